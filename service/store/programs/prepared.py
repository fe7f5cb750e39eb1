"""What a worker keeps on disk so that a stored model starts at full speed: its prepared weights, and the shapes that it
has been called with. All of it can be deleted, and is then made again."""

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from pydantic import NonNegativeInt, TypeAdapter

from tensorops.ops.backends.weights import WORTH_SHARING, Weights
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.graph import Call
from tensorops.ops.graphs.program_ops import Finder, ProgramReader
from tensorops.ops.ir.symbolic import hint
from tensorops.ops.programs import Program
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import MIB, TRUSTED
from tensorops.schemas.requests import ProgramRequest
from tensorops.schemas.tensors import Tensor
from tensorops.service.store.files.disk import PRIVATE_FOLDER, open_private

FOLDER = "prepared"

_Example: TypeAlias = dict[str, tuple[DType, tuple[NonNegativeInt, ...]]]
"""The dtype and the shape of each input."""
_EXAMPLES_FILE = TypeAdapter(dict[str, _Example])

_EXAMPLES = "shapes.json"
_MOST_EXAMPLES = 4
_MOST_BYTES, _MOST_WORK = 256 * MIB, 2**36  # of a call that warms a model up, which takes about a second
_GUESS = 16  # for a free size other than the batch


class LoadedProgram:
    def __init__(
        self, definition: Any, weights: memoryview | None, folder: Path, has_room: Callable[[int], bool]
    ) -> None:
        """`weights` is the file that the definition has views of."""
        self._examples, prepared = folder / _EXAMPLES, Weights(folder / "weights", partial(_release, weights), has_room)
        note = partial(_note, self._examples) if weights and len(weights) >= WORTH_SHARING else None
        for each in (folder.parent, folder) if note else ():
            with contextlib.suppress(OSError):
                each.mkdir(PRIVATE_FOLDER)
        self.program = Program(definition, TRUSTED, prepared, note)
        self._is_warm = False

    def warm_up(self, engine: Engine, find: Finder) -> None:
        """Call it with zeros, so that it is planned and compiled, and its weights are prepared."""
        read = ProgramReader(partial(read_input, limits=engine.limits), find)
        for example in () if self._is_warm else _read(self._examples).values() or self._guesses():
            with contextlib.suppress(TensorOpsError):
                if sum(Tensor(*each).nbytes for each in example.values()) > _MOST_BYTES:
                    continue
                inputs = {name: np.zeros(shape, dtype.numpy) for name, (dtype, shape) in example.items()}
                prepared = engine.prepare(call := self.program.call(ProgramRequest(inputs=inputs), read, engine.limits))
                if not prepared or (prepared.plan.work <= _MOST_WORK and prepared.plan.most_bytes <= _MOST_BYTES):
                    engine.execute(call, prepared)
        self._is_warm = True

    def _guesses(self) -> Iterator[_Example]:
        declared = {name: self.program.declared[name] for name in self.program.required}
        known = {
            name: (each.dtype, each.shape) for name, each in declared.items() if each.dtype and each.shape is not None
        }
        for batch in (1, 2) if len(known) == len(declared) else ():
            yield {
                name: (
                    dtype,
                    tuple((_GUESS if axis else batch) if size is None else size for axis, size in enumerate(shape)),
                )
                for name, (dtype, shape) in known.items()
            }


def lately_used(folder: Path) -> list[str]:
    """The revisions that have been called, from the one that was last planned."""
    return [path.parent.name for path in sorted(folder.glob(f"*/{_EXAMPLES}"), key=os.path.getmtime, reverse=True)]


def folders(parent: Path) -> list[Path]:
    """Each is named for a revision."""
    return list(parent.glob("[0-9a-f]" * 32))


def _release(weights: memoryview | None) -> None:
    """The pages leave this process's memory. Any that a kernel reads come back."""
    if weights and isinstance(weights.obj, mmap.mmap):
        weights.obj.madvise(mmap.MADV_DONTNEED)


def _note(path: Path, call: Call) -> None:
    """Keep one example for each way in which its sizes are 0, 1 or more, since those are planned apart."""
    example = {
        name: (each.dtype, tuple(map(hint, each.shape)))
        for name, each in call.inputs.items()
        if isinstance(name, str) and isinstance(each, Tensor)
    }
    kind, examples = "".join(str(min(size, 2)) for _, shape in example.values() for size in shape), _read(path)
    if kind not in examples and len(examples) < _MOST_EXAMPLES:
        with contextlib.suppress(OSError), open_private(path, "wb") as file:
            file.write(_EXAMPLES_FILE.dump_json(examples | {kind: example}))


def _read(path: Path) -> dict[str, _Example]:
    with contextlib.suppress(OSError, ValueError):
        return _EXAMPLES_FILE.validate_json(path.read_bytes())
    return {}

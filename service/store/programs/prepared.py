"""What a worker keeps on disk so that a stored model starts at full speed: its prepared weights, and the shapes that it
has been called with. All of it can be deleted, and is then made again."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from pydantic import NonNegativeInt, TypeAdapter

from tensorops.ops import cancellation
from tensorops.ops.backends.cpu import tiers
from tensorops.ops.backends.weights import WORTH_SHARING, Weights
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.declared import is_deferred
from tensorops.ops.graphs.graph import Call, Graph
from tensorops.ops.graphs.program_ops import Reader
from tensorops.ops.ir.symbolic import hint
from tensorops.ops.programs import Program
from tensorops.schemas import mapped
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.limits import MIB, TRUSTED
from tensorops.schemas.requests import ProgramRequest
from tensorops.schemas.tensors import Tensor
from tensorops.service.store.files.disk import PRIVATE_FOLDER, open_private

FOLDER = "prepared"

Example: TypeAlias = dict[str, tuple[DType, tuple[NonNegativeInt, ...]]]
"""The dtype and the shape of each input."""
_EXAMPLES_FILE = TypeAdapter(list[Example])

_EXAMPLES = "shapes.json"
_FIRST_EXAMPLES, _MOST_EXAMPLES = 4, 8
_MOST_BYTES, _MOST_WORK = 256 * MIB, 2**36  # of a call that warms a model up, which takes about a second
_GUESSES = (16, 1, 256)  # for the free sizes other than the batch, until one suits
_FEW_NODES, _ITERATIONS = 16, 3
_LOOP_SECONDS, _LOOP_SECONDS_PER_MIB = 5, 0.1


class LoadedProgram:
    def __init__(
        self, definition: Any, weights: memoryview | None, folder: Path, has_room: Callable[[int], bool]
    ) -> None:
        """`weights` is the file that the definition has views of."""
        self._weight_bytes, self.has_weights = len(weights or b""), bool(weights)
        self._noted = _Noted()
        prepared = Weights(folder / "weights", partial(mapped.release, weights or b""), has_room)
        self.program = Program(definition, TRUSTED, prepared, self._noted.add)
        graph = self.program.graph
        self._noted.is_a_model = self.has_weights or len(graph.nodes) > _FEW_NODES or bool(graph.programs)
        if self._weight_bytes >= WORTH_SHARING or graph.programs:
            self._noted.keep_in(folder)
        self.is_warm, self.used = False, time.monotonic()
        self._warming, self._tried = cancellation.Mutex(), list[tuple[Example, bool]]()

    def examples(self) -> list[Example]:
        return self._noted.examples()

    def warm_up(self, engine: Engine, others: Iterable[Example], read: Reader, *, again: bool = False) -> bool:
        """Call it with zeros, so that it is planned and compiled, and its weights are prepared.

        The shapes are those that it has been called with and the `others`, or if none suits it, guesses. Tells whether
        that was worth anything. A refusal may be due to the zeros or the sizes, so it is passed over.
        """
        with self._warming, contextlib.suppress(TimeoutError):
            self._tried = [] if again else self._tried
            for examples in ([*self.examples(), *others], *map(self._guesses, _GUESSES)):
                if sum(self._run(engine, each, read) for each in examples if self._noted.is_worthwhile(each)):
                    break
        self.is_warm, self.used = True, time.monotonic()
        return self._noted.is_a_model or bool(self._tried)

    def _run(self, engine: Engine, example: Example, read: Reader) -> bool:
        """Once for each example. Tells whether its shapes suit."""
        for tried, suits in self._tried:
            if tried == example:
                return suits
        suits, defaults = False, self.program.defaults
        given = {name: each for name, each in example.items() if not (name in defaults and is_deferred(defaults[name]))}
        with contextlib.suppress(TensorOpsError), tiers.waiting_for_kernels():
            if _nbytes(given) <= _MOST_BYTES:
                inputs = {name: self._stand_in(*each) for name, each in given.items()}
                prepared = engine.prepare(call := self.program.call(ProgramRequest(inputs=inputs), read, engine.limits))
                if not prepared or (prepared.plan.work <= _MOST_WORK and prepared.plan.most_bytes <= _MOST_BYTES):
                    with self._bounding_loops(call):
                        engine.execute(call, prepared)
                suits = True
        self._tried.append((example, suits))
        return suits

    def _stand_in(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        """An integer may be a loop's count, whose later iterations have other shapes than the first."""
        may_count = dtype.is_integer and not shape and _has_a_loop(self.program.graph)
        return np.array(_ITERATIONS, dtype.numpy) if may_count else np.zeros(shape, dtype.numpy)

    @contextlib.contextmanager
    def _bounding_loops(self, call: Call) -> Iterator[None]:
        """A loop may never end on zeros. This then raises `TimeoutError`."""
        if not _has_a_loop(call.graph):
            yield
            return
        flag = _AlsoSetBy(cancellation.abandoned.get())
        (timer := threading.Timer(_LOOP_SECONDS + _LOOP_SECONDS_PER_MIB * self._weight_bytes / MIB, flag.set)).start()
        token = cancellation.abandoned.set(flag)
        try:
            yield
        except cancellation.Abandoned:
            if flag.outer.is_set():
                raise
            raise TimeoutError from None
        finally:
            cancellation.abandoned.reset(token)
            timer.cancel()

    def _guesses(self, free: int) -> Iterator[Example]:
        declared = {name: self.program.declared[name] for name in self.program.required}
        known = {
            name: (each.dtype, each.shape) for name, each in declared.items() if each.dtype and each.shape is not None
        }
        for batch in (1, 2) if len(known) == len(declared) else ():
            yield {
                name: (
                    dtype,
                    tuple((free if axis else batch) if size is None else size for axis, size in enumerate(shape)),
                )
                for name, (dtype, shape) in known.items()
            }


class _AlsoSetBy(cancellation.Event):
    def __init__(self, outer: cancellation.Flag) -> None:
        super().__init__()
        self.outer = outer

    def is_set(self) -> bool:
        return super().is_set() or self.outer.is_set()


class _Noted:
    """The shapes for which a program had to be planned. With a folder, other workers and later starts see them too."""

    is_a_model = False

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._own = list[Example]()

    def keep_in(self, folder: Path) -> None:
        self._folder = folder
        for each in (folder.parent, folder):
            with contextlib.suppress(OSError):
                each.mkdir(PRIVATE_FOLDER)

    def is_worthwhile(self, example: Example) -> bool:
        """A few nodes on small tensors are planned in no time, and need no kernels of their own."""
        return self.is_a_model or _nbytes(example) >= MIB

    def examples(self) -> list[Example]:
        shared = examples_in(self._folder) if self._folder else []
        return shared + [each for each in self._own if each not in shared]

    def add(self, call: Call) -> None:
        """After the first few, only one whose sizes are 0, 1 or more in a new way, since those are planned apart."""
        example = {
            name: (each.dtype, tuple(map(hint, each.shape)))
            for name, each in call.inputs.items()
            if isinstance(name, str) and isinstance(each, Tensor)
        }
        if not self.is_worthwhile(example) or example in (examples := self.examples()):
            return
        if len(examples) < (_FIRST_EXAMPLES if _kind(example) in map(_kind, examples) else _MOST_EXAMPLES):
            self._own.append(example)
            if self._folder:
                with contextlib.suppress(OSError), open_private(self._folder / _EXAMPLES, "wb") as file:
                    file.write(_EXAMPLES_FILE.dump_json([*examples, example]))


def examples_in(folder: Path) -> list[Example]:
    with contextlib.suppress(OSError, ValueError):
        return _EXAMPLES_FILE.validate_json((folder / _EXAMPLES).read_bytes())
    return []


def lately_used(folder: Path) -> list[str]:
    """The revisions that have been called, from the one that was last planned."""
    return [path.parent.name for path in sorted(folder.glob(f"*/{_EXAMPLES}"), key=os.path.getmtime, reverse=True)]


def folders(parent: Path) -> list[Path]:
    """Each is named for a revision."""
    return list(parent.glob("[0-9a-f]" * 32))


def _has_a_loop(graph: Graph) -> bool:
    return any(node.op.name.endswith(".loop") for node in graph.nodes)


def _kind(example: Example) -> list[int]:
    return [min(size, 2) for _, shape in example.values() for size in shape]


def _nbytes(example: Example) -> int:
    return sum(Tensor(*each).nbytes for each in example.values())

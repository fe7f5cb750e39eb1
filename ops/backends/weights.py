"""A program's weights in the form that its kernels read: computed and packed once, and shared by all its plans.

With a folder they go into a file there, which every worker maps. That is a cache for this processor, never a stored
format: a file that is missing or damaged is made again.
"""

import contextlib
import hashlib
import mmap
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np

from tensorops.ops import reference
from tensorops.ops.backends import pieces
from tensorops.ops.cancellation import Mutex, require_no_deadline
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import round_up
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning.memory import ALIGNMENT
from tensorops.schemas.buffers import HUGE_PAGE, with_huge_pages
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import Unavailable
from tensorops.schemas.limits import MIB
from tensorops.schemas.tensors import raw_bytes

_MOST_FILES = 4
WORTH_SHARING = MIB


class Packer(Protocol):
    """Its repr says all about it."""

    @property
    def nbytes(self) -> int: ...

    def apply(self, value: Value) -> Iterator[Array]:
        """The packed value, in consecutive pieces."""


class Preparation(NamedTuple):
    value: Value
    """It follows from constants alone."""
    packing: Packer | None = None
    """Without one, it is row-major."""

    @property
    def nbytes(self) -> int:
        return round_up((self.packing or self.value).nbytes, ALIGNMENT)

    @property
    def owners(self) -> tuple["Weights", ...]:
        """Those of the programs whose weights it follows from. A weight's name means something only to its owner."""
        found = (value.params["owner"] for value in in_dependency_order([self.value]) if "weight" in value.params)
        return tuple(dict.fromkeys(found))

    def key(self) -> bytes:
        """Among those with the same `owners`."""
        numbers = {value: number for number, value in enumerate(in_dependency_order([self.value]))}
        digest, owners = hashlib.sha256(repr(self.packing).encode()), self.owners
        for value in numbers:
            is_plain = value.primitive is not Structural.CONSTANT
            what = value.params if is_plain else value.params.get("weight") or value.params["array"].tobytes()
            if len(owners) > 1 and "weight" in value.params:
                what = what, id(value.params["owner"])
            digest.update(
                repr((value.primitive, value.dtype, value.shape, what, *map(numbers.get, value.operands))).encode()
            )
        return digest.digest()

    def compute(self) -> Iterator[memoryview]:
        """Its `nbytes`, a few megabytes at a time."""
        value, missing = self.value, self.nbytes
        for array in self.packing.apply(value) if self.packing else pieces.in_order(value):
            missing -= array.nbytes
            yield raw_bytes(array)
        yield memoryview(bytes(missing))


class Weights:
    def __init__(
        self,
        folder: Path | None = None,
        on_prepared: Callable[[], None] = lambda: None,
        has_room: Callable[[int], bool] = bool,
    ) -> None:
        """The folder is this program's alone. After `on_prepared`, the weights as they were given are seldom read."""
        self._folder, self._on_prepared, self._has_room = folder, on_prepared, has_room
        self._arrays: WeakValueDictionary[bytes, Array] = WeakValueDictionary()
        self._lock = Mutex()

    def __reduce__(self) -> tuple[type["Weights"], tuple[()]]:
        """A job pickles a loop's body, and so its weights' owner. What is prepared stays behind."""
        return Weights, ()

    def prepare(self, preparations: Iterable[Preparation]) -> dict[Preparation, Array]:
        """The bytes of each, kept for as long as anything holds them. An inlined program prepares its own."""
        groups: dict[tuple[Weights, ...], list[Preparation]] = {}
        for preparation in dict.fromkeys(preparations):
            groups.setdefault(preparation.owners, []).append(preparation)
        prepared: dict[Preparation, Array] = {}
        for owners, group in groups.items():
            prepared |= (owners[0] if len(owners) == 1 else self)._prepare(group)
        return prepared

    def _prepare(self, preparations: list[Preparation]) -> dict[Preparation, Array]:
        keys = {preparation: preparation.key() for preparation in preparations}
        with self._lock:
            found = {key: array for key in keys.values() if (array := self._arrays.get(key)) is not None}
            if missing := dict(sorted({key: each for each, key in keys.items() if key not in found}.items())):
                found |= zip(missing, self._make(missing), strict=True)
                self._arrays.update(found)
                self._on_prepared()
        return {preparation: found[key] for preparation, key in keys.items()}

    def _make(self, preparations: dict[bytes, Preparation]) -> list[Array]:
        ends, memory = [0, *accumulate(preparation.nbytes for preparation in preparations.values())], None
        if ends[-1] >= WORTH_SHARING:
            require_no_deadline()
        if self._folder and ends[-1] >= WORTH_SHARING:
            with contextlib.suppress(OSError, Unavailable):  # Then each worker has a copy of its own.
                path = self._folder / hashlib.sha256(b"".join([_code_digest(), *preparations])).hexdigest()[:32]
                if (memory := _map(path, ends[-1])) is None and self._has_room(ends[-1]):
                    _write(path, self._compute(preparations.values()), ends[-1])
                    memory = _map(path, ends[-1])
        if memory is None:
            memory = np.empty(ends[-1] + ALIGNMENT, np.uint8)
            memory = memory[-memory.ctypes.data % ALIGNMENT :]
            filled = 0
            for piece in self._compute(preparations.values()):
                memory.data[filled : filled + len(piece)] = piece
                filled += len(piece)
        return [memory[start:stop] for start, stop in pairwise(ends)]

    def _compute(self, preparations: Iterable[Preparation]) -> Iterator[memoryview]:
        for preparation in preparations:
            yield from preparation.compute()
            if preparation.nbytes >= WORTH_SHARING:
                self._on_prepared()


@cache
def _code_digest() -> bytes:
    """Of the code that decides what a file holds."""
    folders = (Path(__file__).parent, Path(reference.__file__).parent)
    return hashlib.sha256(
        b"".join(path.read_bytes() for each in folders for path in sorted(each.rglob("*.py")))
    ).digest()


def _write(path: Path, content: Iterable[memoryview], nbytes: int) -> None:
    """It ends with a checksum, so it needs no syncing. Of workers that race, the first keeps its file."""
    path.parent.mkdir(0o700, exist_ok=True)
    for stale in sorted(path.parent.iterdir(), key=os.path.getmtime)[: 1 - _MOST_FILES]:
        stale.unlink(missing_ok=True)
    if 2 * nbytes > shutil.disk_usage(path.parent).free:
        return
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        checksum, pending = 0, bytearray()
        for piece in content:
            checksum = zlib.crc32(piece, checksum)
            pending += piece
            # Linux caches such aligned writes in huge pages, which spare a product most of its TLB misses.
            del pending[: draft.write(pending[: len(pending) // HUGE_PAGE * HUGE_PAGE])]
        draft.write(pending + checksum.to_bytes(4))
        draft.flush()
        os.link(draft.name, path)


def _map(path: Path, nbytes: int) -> Array | None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == nbytes + 4:
            content = np.frombuffer(with_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), np.uint8)
            if zlib.crc32(content[:nbytes].data).to_bytes(4) == content[nbytes:].tobytes():
                return content
        path.unlink()
    return None

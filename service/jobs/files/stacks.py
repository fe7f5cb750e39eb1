"""Many files as one input, along a new first axis."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.labels.axes import Grid, end_to_end
from tensorops.ops.labels.dims import BY_POSITION
from tensorops.ops.labels.times import Clock
from tensorops.ops.machine import usable_cores
from tensorops.ops.planning.regions import Box, shape_of
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import DTypeMismatch, InvalidTensor, ShapeMismatch
from tensorops.schemas.inputs import Location, check_shape
from tensorops.schemas.limits import MIB, Limits
from tensorops.schemas.messages import listing, quote, quote_path
from tensorops.schemas.tensors import Shape, show
from tensorops.service.jobs.files import patterns
from tensorops.service.jobs.files.archives import Zipped
from tensorops.service.jobs.files.opening import Opened
from tensorops.service.jobs.files.roots import Roots
from tensorops.service.jobs.files.sources import Source

_WORTH_OPENING = MIB  # Each read opens a file anew, so it should take this much of it.
_THREADS = Threads(8)  # They mostly wait, for S3 or for a decoder's process.


@dataclass(frozen=True)
class Stack:
    layers: Sequence[Source]
    fingerprint: str
    is_local: bool

    @property
    def dtype(self) -> DType:
        return self.layers[0].dtype

    @property
    def shape(self) -> Shape:
        return (len(self.layers), *self.layers[0].shape)

    @cached_property
    def block_shape(self) -> Shape:
        shape = self.shape[1:]
        stored = {shape if isinstance(each, Zipped) else each.block_shape or (1,) * len(shape) for each in self.layers}
        block = [max(min(max(sizes), size), 1) for size, *sizes in zip(shape, *stored, strict=True)]
        for axis in reversed(range(len(shape))):
            times = max(_WORTH_OPENING // (math.prod(block) * self.dtype.itemsize), 1)
            block[axis] = min(block[axis] * times, max(shape[axis], 1))
        return (1, *block)

    def read(self, box: Box) -> Array:
        if len(box[0]) == 1:
            return self.layers[box[0].start].read(box[1:])[None]
        out = buffers.empty(shape_of(box), self.dtype.numpy)

        def fill(number: int) -> None:
            out[number - box[0].start] = self.layers[number].read(box[1:])

        _THREADS.map(fill, box[0], 1 if self.is_local else None)
        return out


def open_stack(location: Location, roots: Roots, limits: Limits, open_file: Callable[[Location], Opened]) -> Opened:
    """The files that the pattern matches now. Each is decoded by its own attributes."""
    uris = [match.uri for match in patterns.matches(location.uri, roots)]
    first = open_file(location.model_copy(update={"uri": uris[0]}))

    def open_alike(uri: str) -> Opened:
        """It keeps only the coordinates that are not the first file's."""
        _require_alike(file := open_file(location.model_copy(update={"uri": uri})), first)
        pairs = zip(file.dimensions, first.dimensions, strict=False)
        return file._replace(dimensions=[own and model and _shared(own, model) for own, model in pairs])

    files = [first, *_THREADS.map(open_alike, uris[1:], usable_cores() if first.path.is_local else None)]
    identity = repr([(file.path.url, file.source.fingerprint) for file in files])
    digest = hashlib.sha256(identity.encode()).hexdigest()
    source = Stack([file.source for file in files], digest, first.path.is_local)
    check_shape(source.shape, limits)
    if any(isinstance(layer, Zipped) for layer in source.layers):
        nbytes = math.prod(first.source.shape) * source.dtype.itemsize
        limits.enforce("max_result_bytes", nbytes, "a stacked .npz array is read whole, and takes {} bytes")
    dimensions = _dimensions(files) if any(first.dimensions) else ()
    return first._replace(source=source, location=location, uri=location.uri, dimensions=dimensions, stacked=files)


def _require_alike(file: Opened, first: Opened) -> None:
    def differs(own: object, model: object) -> str:
        return f"{quote_path(file.uri)} has {own}, but {quote_path(first.uri)} has {model}"

    if file.source.shape != first.source.shape:
        raise ShapeMismatch(differs(f"shape {show(file.source.shape)}", show(first.source.shape)))
    if file.source.dtype is not first.source.dtype:
        raise DTypeMismatch(differs(f"dtype {file.source.dtype}", first.source.dtype))
    if (own := _names(file)) != (model := _names(first)):
        raise ShapeMismatch(f"{differs(f'the dimensions {listing(own)}', listing(model))}; {BY_POSITION}")
    if _scale(clock := file.clock or file.nominal_clock) != _scale(other := first.clock or first.nominal_clock):
        units = [f"{quote(each.units)} ({each.calendar or 'durations'})" if each else "none" for each in (clock, other)]
        raise InvalidTensor(f'{differs(f"the time units {units[0]}", units[1])}; "units" on the input converts them')


def _names(file: Opened) -> list[str]:
    return [quote(each[0]) if each else "none" for each in file.dimensions] if any(file.dimensions) else []


def _scale(clock: Clock | None) -> object:
    return clock and (clock.tick, clock.epoch, clock.timeline)


def _shared(own: tuple[str, Grid], model: tuple[str, Grid]) -> tuple[str, Grid]:
    has_none = own[1].coordinates is None and model[1].coordinates is None
    return model if has_none or own[1].equals(model[1]) else own


def _dimensions(files: Sequence[Opened]) -> list[tuple[str, Grid] | None]:
    """An axis on which each file has its own place keeps only its name. If it has one element, the new axis is it."""
    new, kept = None, list(files[0].dimensions)
    for axis, (name, grid) in ((axis, each) for axis, each in enumerate(files[0].dimensions) if each):
        grids = [each[1] for file in files if (each := file.dimensions[axis])]
        if _tells_files_apart(name, grids, files):
            key = tuple(each.key for each in grids)
            kept[axis] = (name, Grid((key, "within a file"), grid.size, lambda: None))
            if grid.size == 1:
                new = new or (name, Grid(key, len(files), partial(end_to_end, grids)))
    return [new, *kept]


def _tells_files_apart(name: str, grids: Sequence[Grid], files: Sequence[Opened]) -> bool:
    """Coordinates must be the same in all files; or else different in all, and be times or single values."""
    first, others = grids[0], [number for number, grid in enumerate(grids) if grid is not grids[0]]
    is_time = bool(first.coordinates and str(first.coordinates.units).endswith(" dates"))
    if not others:
        return is_time and first.size == len(files) == 1
    problem = (
        f"{quote_path(files[others[0]].uri)} has other coordinates for {quote(name)} than {quote_path(files[0].uri)}"
    )
    if (is_time or first.size == 1) and (joined := end_to_end(grids)):
        seen: dict[bytes, Opened] = {}
        for file, values in zip(files, joined.values.reshape(len(files), -1), strict=True):
            if (twin := seen.setdefault(values.tobytes(), file)) is not file:
                repeated = f"{quote_path(file.uri)} has the same as {quote_path(twin.uri)}"
                raise ShapeMismatch(f"{problem}, but {repeated}; all must agree, or all differ; {BY_POSITION}")
        return True
    raise ShapeMismatch(f"{problem}; {BY_POSITION}")

"""Gives one sample to both models, each in its own dtypes, layouts and batch size."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.diffing.layouts import CHANNEL_MOVES
from tensorops.ops.diffing.quantization import Values, find_quantization
from tensorops.ops.graphs.aliases import Aliases
from tensorops.ops.graphs.calls import Reader
from tensorops.ops.graphs.declared import as_declared, is_bare
from tensorops.ops.graphs.graph import Call
from tensorops.ops.programs import Program
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import ArityMismatch
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, quote
from tensorops.schemas.requests import DeclaredInput, ProgramRequest
from tensorops.schemas.tensors import Input, Scalar, Tensor
from tensorops.schemas.values import flatten


class Sample(NamedTuple):
    own: Call
    other: Call | None
    names: Mapping[str, str]
    """The other model's name for each input that was given, in the first one's order."""


class Sampler:
    def __init__(self, program: Program, against: Program | None, read: Reader, limits: Limits) -> None:
        self._own, self._other, self._read = _Inputs(program), against and _Inputs(against), read
        self._limits = limits

    def samples(self, given: Any, *, may_split: bool) -> Iterator[Sample]:
        """With `may_split`, a model whose batch is fixed at 1 gets each row of a batch in turn."""
        program = self._own.program
        program.require_inputs(named := program.by_name(given))
        with about("the other model", "against"):
            names = self._paired([name for name in program.declared if name in named])
        inputs = {}
        for name in names:
            with about(f"input {quote(name)}", "inputs", name):
                inputs[name] = self._own.read(name, named[name], self._read)
        for row in self._rows(inputs, names) if may_split else [inputs]:
            check_cancelled()
            yield self._sample(row, names)

    def _paired(self, names: Sequence[str]) -> dict[str, str]:
        """Inputs go by name if the other model has all the names, and else by position."""
        if not self._other:
            return {name: name for name in names}
        own, other = self._own.program, self._other.program
        paired = paired_by_name(names, own.input_aliases, other.declared, other.input_aliases)
        if len(paired) < len(names) and len(other.required) != len(names):
            raise ArityMismatch(f"takes {len(other.required)} inputs, whereas this one takes {len(names)}")
        return paired if len(paired) == len(names) else dict(zip(names, other.required, strict=True))

    def _rows(self, inputs: Mapping[str, Input], names: Mapping[str, str]) -> Iterator[dict[str, Input]]:
        rows, batched = dict(inputs), dict[str, Tensor]()
        for name, given in inputs.items():
            shape = self._own.program.declared[name].shape
            if isinstance(given, Tensor) and shape and shape[0] in (1, None):
                array = given.values[None] if len(given.shape) == len(shape) - 1 else given.values
                rows[name] = tensor = Tensor.of(array, given.placement)
                theirs = self._other and self._other.program.declared[names[name]].shape
                if array.ndim == len(shape) and len(array) > 1 and 1 in (shape[0], theirs and theirs[0]):
                    batched[name] = tensor
        if len(counts := {tensor.shape[0] for tensor in batched.values()}) != 1:
            yield rows
            return
        for row in range(*counts):
            yield rows | {name: Tensor.of(x.values[row : row + 1], x.placement) for name, x in batched.items()}

    def _sample(self, inputs: Mapping[str, Input], names: Mapping[str, str]) -> Sample:
        own, theirs = {}, {}
        for name, given in inputs.items():
            own[name] = theirs[names[name]] = given
            if isinstance(given, Tensor):
                ports = [self._own.port(name), *([self._other.port(names[name])] if self._other else [])]
                scales = (port.quantization for port in ports if port and port.array.dtype == given.values.dtype)
                values = Values(given.values, next(scales, None))
                own[name], theirs[names[name]] = (_converted(given, values, port) for port in (ports[0], ports[-1]))
        call = self._own.call(own, self._read, self._limits)
        if not self._other:
            return Sample(call, None, names)
        with about("the other model", "against"):
            declared = self._other.program.declared
            theirs = {name: _fit_to_shape(given, declared[name].shape) for name, given in theirs.items()}
            return Sample(call, self._other.call(theirs, self._read, self._limits), names)


class _Inputs:
    """What one model takes."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._scales = find_quantization(Call(program.graph, program.own_inputs), program.quantization)

    def port(self, name: str) -> Values | None:
        """An empty tensor in the form of this input, if it has a declared dtype."""
        dtype = self.program.declared[name].dtype
        return Values.of(np.empty(0, dtype.numpy), self._scales.get((name, None))) if dtype else None

    def read(self, name: str, document: Any, read: Reader) -> Input:
        """Bare values take the declared dtype, but for floats that are yet to be quantised."""
        port, dtype = self.port(name), self.program.declared[name].dtype
        if not is_bare(document):
            return read(document)
        is_real = port and port.quantization and float in map(type, flatten(document)[0])
        return as_declared(document, DeclaredInput(dtype=DType.FLOAT32 if is_real else dtype), None, read)

    def call(self, inputs: Mapping[str, Input], read: Reader, limits: Limits) -> Call:
        named: Any = {self.program.input_aliases.unambiguous(name): given for name, given in inputs.items()}
        return self.program.call(ProgramRequest.model_construct(inputs=named, outputs=None), read, limits)


def paired_by_name(
    names: Sequence[str], aliases: Aliases, others: Collection[str], other_aliases: Aliases
) -> dict[str, str]:
    """The other side's tensor for those of these that have one, or nothing if two would share it.

    Aliases come first, since a converter numbers a signature's tensors in no fixed order.
    """
    by_alias = {alias: other for other in others for alias in other_aliases.of(other)}
    theirs = {other: other for other in others} | by_alias
    found = {name: next((theirs[each] for each in (*aliases.of(name), name) if each in theirs), None) for name in names}
    paired = {name: other for name, other in found.items() if other is not None}
    return paired if len(set(paired.values())) == len(paired) else {}


def _converted(given: Tensor, values: Values, port: Values | None) -> Tensor:
    """Real values are rounded to what a model takes, and other integers are cast if they all fit."""
    if port is None:
        return given
    if values.is_comparable(port):
        return Tensor.of(values.stored_as(port), given.placement)
    if not (values.is_real or port.is_real) and ((cast := values.array.astype(port.array.dtype)) == values.array).all():
        return Tensor.of(cast, given.placement)
    return given


def _fit_to_shape(given: Input, declared: Sequence[int | None] | None) -> Input:
    """A converter may move an image's channels, or add or drop axes of size 1."""
    if isinstance(given, Scalar) or declared is None:
        return given
    array = given.values
    moved = (array.transpose(axes) for axes in CHANNEL_MOVES.get(array.ndim, ()))
    for each in (array, *moved):
        if each.ndim == len(declared) and all(
            size in (None, own) for size, own in zip(declared, each.shape, strict=True)
        ):
            return Tensor.of(each, given.placement)
    shape = [array.shape[0] if size is None and not axis and array.ndim else size for axis, size in enumerate(declared)]
    if None not in shape and [size for size in shape if size != 1] == list(array.squeeze().shape):
        return Tensor.of(array.reshape(shape), given.placement)  # type: ignore[arg-type]
    return given

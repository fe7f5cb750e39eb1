"""RNN, GRU and LSTM. The inputs of all steps go through one product, and a loop does the rest."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pydantic import Field

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.onnx import activations as functions
from tensorops.ops.dialects.onnx.common import Count, floats, within_rounding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir import loops
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import indices
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import DType, dtypes
from tensorops.schemas.errors import InvalidValue, ShapeMismatch
from tensorops.schemas.messages import listing, quote
from tensorops.schemas.tensors import Shape, show

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Numbers: TypeAlias = Annotated[Sequence[float], Field(max_length=6)]
Names: TypeAlias = Annotated[Sequence[str], Field(max_length=6)] | None
Limit: TypeAlias = Annotated[float, Field(gt=0)] | None
Activation: TypeAlias = Callable[[Value], Value]

_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "relu": functions.relu,
    "tanh": lambda x: prim.tanh(x),
    "sigmoid": functions.sigmoid,
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "leakyrelu": functions.leaky_relu,
    "thresholdedrelu": functions.thresholded_relu,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: alpha * prim.tanh(beta * x),
    "hardsigmoid": functions.hard_sigmoid,
    "elu": functions.elu,
    "softsign": functions.softsign,
    "softplus": functions.softplus,
}
_OPERANDS = [
    *floats("X", "W", "R"),
    *floats("B", optional=True),
    indices("sequence_lens", dtypes("int32"), optional=True),
    *floats("initial_h", optional=True),
]


class Layer(NamedTuple):
    """What the three have in common."""

    x: Value
    w: Value
    r: Value
    bias: Value | None
    lengths: Value | None
    direction: Direction
    layout: int
    hidden_size: int | None
    multiply: Callable[..., Value] = prim.matmul
    with_w: Sequence[Value] = ()
    with_r: Sequence[Value] = ()
    """What else `multiply` takes with W and with R, by direction."""

    def run(
        self,
        gates: int,
        initial: dict[str, Value | None],
        cell: Callable[..., Sequence[Value]],
        peepholes: Value | None = None,
    ) -> list[Value]:
        """Y and the last states.

        `cell` takes a direction's number, the gates' inputs, the states, R', its bias, `with_r` and the peepholes.
        """
        x, ways = self._time_first(self.x), 1 + (self.direction == "bidirectional")
        (steps, batch, features), size = x.shape, self.hidden_size or self.r.shape[2]
        w, r = _shaped("W", self.w, (ways, gates * size, features)), _shaped("R", self.r, (ways, gates * size, size))
        bias = _shaped("B", self.bias, (ways, 2 * gates * size), x.dtype)
        peepholes = peepholes and _shaped("P", peepholes, (ways, 3 * size))
        stated = (batch, ways, size) if self.layout else (ways, batch, size)
        states = [self._time_first(_shaped(name, state, stated, x.dtype)) for name, state in initial.items()]
        is_within = [self._mask(self.lengths, steps, batch)] if self.lengths else []
        results, scanned = [], len(states) + 1 + len(is_within)
        for way in range(ways):

            def step(*given: Value, way: int = way) -> list[Value]:
                before, (inputs, *mask), weights = given[: len(states)], given[len(states) : scanned], given[scanned:]
                after = cell(way, inputs, before, *weights)
                kept = [select(mask[0], *pair) for pair in zip(after, before, strict=True)] if mask else after
                return [*kept, select(mask[0], after[0], 0) if mask else after[0]]

            own = partial(prim.slice_axis, axis=0, index=way)
            turn = partial(composites.flipped, axis=0) if way or self.direction == "reverse" else composites.identity
            input_bias, own_bias = _split(own(bias), 2)
            projected = self.multiply(turn(prim.widened(x)), _transposed(own(w)), *map(own, self.with_w))
            rows = [projected + input_bias, *map(turn, is_within)]
            weights = [_transposed(own(r)), own_bias, *map(own, self.with_r), *([own(peepholes)] if peepholes else [])]
            *last, y = loops.scan(step, [*map(own, states)], rows, weights)
            if self.lengths:  # As in onnxruntime, a sequence without steps has zeros for its states.
                last = [select(prim.reshape(self.lengths, (batch, 1)) > 0, each, 0) for each in last]
            results.append(
                [
                    prim.reshape(turn(y), (steps, 1, batch, size)),
                    *(prim.reshape(each, (1, batch, size)) for each in last),
                ]
            )
        y, *last = (prim.concat(parts, parts[0].rank - 3) for parts in zip(*results, strict=True))
        y = prim.transpose(y, (2, 0, 1, 3)) if self.layout else y
        return [each.to(x.dtype) for each in (y, *map(self._time_first, last))]

    def _time_first(self, x: Value) -> Value:
        return prim.transpose(x, (1, 0, 2)) if self.layout else x

    def _mask(self, lengths: Value, steps: int, batch: int) -> Value:
        wide = _shaped("sequence_lens", lengths, (batch,)).to(DType.INT64)
        error = InvalidValue("a length in sequence_lens is negative, or more than the {} steps of X")
        checked = prim.guard(wide, refuse=(wide < 0) | (wide > steps), error=error, sizes=(steps,))
        return prim.reshape(prim.iota(steps), (steps, 1, 1)) < prim.reshape(checked, (batch, 1))

    def activations(
        self, defaults: Sequence[str], names: Names, alphas: Numbers, betas: Numbers
    ) -> list[Sequence[Activation]]:
        """Each direction's. Those that take an alpha or a beta take the next one."""
        count, ways = len(defaults), 1 + (self.direction == "bidirectional")
        names = names or [*defaults] * ways
        if len(names) != count * ways and (count, len(names)) != (1, 2):  # RNN's own default has two.
            raise InvalidValue(f"activations needs {count * ways} names, got {len(names)}")
        left: dict[str, Iterator[float]] = {"alpha": iter(alphas), "beta": iter(betas)}
        made = []
        for name in names:
            if not (function := _ACTIVATIONS.get(name.lower())):
                raise InvalidValue(f"there is no activation {quote(name)}; use {listing(_ACTIVATIONS, 'or')}")
            takes = inspect.signature(function).parameters
            made.append(partial(function, **{key: next(left[key], takes[key].default) for key in left if key in takes}))
        return [made[way * count :][:count] for way in range(ways)]


def _shaped(name: str, x: Value | None, shape: Shape, dtype: DType = DType.FLOAT32) -> Value:
    """In float32 at least. One that is left out is zeros."""
    if x and x.shape != shape:
        raise ShapeMismatch(f"{name} needs shape {show(shape)}, got {show(x.shape)}")
    return prim.widened(x or prim.broadcast_to(constant(0, dtype), shape))


def _transposed(x: Value) -> Value:
    return prim.transpose(x, (1, 0))


def _split(x: Value, count: int) -> list[Value]:
    size = x.shape[-1] // count
    return [prim.slice_axis(x, -1, slice(n * size, (n + 1) * size)) for n in range(count)]


def _clipped(x: Value, limit: float | None) -> Value:
    return composites.clamped(x, limit and -limit, limit)


def _declare(name: str, gates: int, *more: str) -> Callable[[Any], Any]:
    inputs = [[[[1.0, 2.0]], [[3.0, 4.0]]], [[[0.1, 0.2]] * gates], [[[0.5]] * gates]]
    return within_rounding.op(
        name,
        [*_OPERANDS, *floats(*more, optional=True)],
        shape=[rank_of("X", exactly=3), rank_of("R", exactly=3)],
        outputs=["Y"],
        optional_outputs=["Y_h", "Y_c"][: 1 + bool(more)],
        example={"inputs": inputs},
    )


@_declare("RNN", 1)
def rnn(
    x: Value, w: Value, r: Value, bias: Value | None, lengths: Value | None, h: Value | None, *,
    direction: Direction = "forward", layout: Literal[0, 1] = 0, hidden_size: Count | None = None, clip: Limit = None,
    activations: Names = None, activation_alpha: Numbers = (), activation_beta: Numbers = (),
) -> list[Value]:  # fmt: skip
    """A plain recurrent layer: at each step, H = f(X W' + H R' + the biases). f is Tanh by default."""
    layer = Layer(x, w, r, bias, lengths, direction, layout, hidden_size)
    chosen = layer.activations(["Tanh"], activations, activation_alpha, activation_beta)

    def cell(way: int, inputs: Value, states: Sequence[Value], r: Value, bias: Value) -> list[Value]:
        return [chosen[way][0](_clipped(inputs + (prim.matmul(states[0], r) + bias), clip))]

    return layer.run(1, {"initial_h": h}, cell)


@_declare("GRU", 3)
def gru(
    x: Value, w: Value, r: Value, bias: Value | None, lengths: Value | None, h: Value | None, *,
    direction: Direction = "forward", layout: Literal[0, 1] = 0, hidden_size: Count | None = None, clip: Limit = None,
    activations: Names = None, activation_alpha: Numbers = (), activation_beta: Numbers = (),
    linear_before_reset: bool = False,
) -> list[Value]:  # fmt: skip
    """A gated recurrent unit. The weights have the update gate, the reset gate and the new state, in that order."""
    layer = Layer(x, w, r, bias, lengths, direction, layout, hidden_size)
    chosen = layer.activations(["Sigmoid", "Tanh"], activations, activation_alpha, activation_beta)

    def cell(way: int, inputs: Value, states: Sequence[Value], r: Value, bias: Value) -> list[Value]:
        (f, g), (before,), (*into_gates, into_new) = chosen[way], states, _split(inputs, 3)
        count = 3 if linear_before_reset else 2
        ahead = partial(prim.slice_axis, axis=-1, index=slice(count * before.shape[1]))
        recurrent = _split(prim.matmul(before, ahead(r)) + ahead(bias), count)
        update, reset = (f(_clipped(a + b, clip)) for a, b in zip(into_gates, recurrent, strict=False))
        if linear_before_reset:
            recalled = reset * recurrent[2]
        else:
            recalled = prim.matmul(reset * before, _split(r, 3)[2]) + _split(bias, 3)[2]
        return [(1 - update) * g(_clipped(into_new + recalled, clip)) + update * before]

    return layer.run(3, {"initial_h": h}, cell)


@_declare("LSTM", 4, "initial_c", "P")
def lstm(
    x: Value, w: Value, r: Value, bias: Value | None, lengths: Value | None, h: Value | None, c: Value | None,
    p: Value | None, *,
    direction: Direction = "forward", layout: Literal[0, 1] = 0, hidden_size: Count | None = None, clip: Limit = None,
    activations: Names = None, activation_alpha: Numbers = (), activation_beta: Numbers = (),
    input_forget: bool = False,
) -> list[Value]:  # fmt: skip
    """Long short-term memory. The weights have the input, output and forget gates and the new cell, in that order."""
    layer = Layer(x, w, r, bias, lengths, direction, layout, hidden_size)
    return run_lstm(layer, h, c, p, clip, activations, activation_alpha, activation_beta, input_forget)


def run_lstm(
    layer: Layer, h: Value | None, c: Value | None, p: Value | None, clip: float | None,
    activations: Names, activation_alpha: Numbers, activation_beta: Numbers, input_forget: bool,
) -> list[Value]:  # fmt: skip
    chosen = layer.activations(["Sigmoid", "Tanh", "Tanh"], activations, activation_alpha, activation_beta)

    def cell(way: int, inputs: Value, states: Sequence[Value], r: Value, bias: Value, *rest: Value) -> list[Value]:
        (f, g, squash), (hidden, before), p = chosen[way], states, rest[len(layer.with_r) :]
        sums = _split(inputs + (layer.multiply(hidden, r, *rest[: len(layer.with_r)]) + bias), 4)

        def gate(number: int, state: Value) -> Value:
            return f(_clipped(sums[number] + _split(p[0], 3)[number] * state if p else sums[number], clip))

        admitted = gate(0, before)
        after = (1 - admitted if input_forget else gate(2, before)) * before + admitted * g(_clipped(sums[3], clip))
        return [gate(1, after) * squash(after), after]

    return layer.run(4, {"initial_h": h, "initial_c": c}, cell, p)

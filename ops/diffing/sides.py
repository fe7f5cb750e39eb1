"""What each side of a diff is given: the inputs, the same inputs for another model, or a device's dump."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tensorops.ops.diffing.matching import Counterpart, layouts
from tensorops.ops.diffing.run import Run
from tensorops.ops.graphs.aliases import Aliases
from tensorops.ops.graphs.calls import Reader
from tensorops.ops.graphs.graph import Call
from tensorops.ops.programs import Program
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import ArityMismatch, DTypeMismatch, InvalidRequest, ShapeMismatch
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, listing, quote, suggestion
from tensorops.schemas.requests import ProgramRequest
from tensorops.schemas.tensors import Input, Scalar, Tensor, show


def call_of(program: Program, inputs: Any, read: Reader, limits: Limits) -> tuple[Call, list[str]]:
    """The call, and the names of the inputs that it was given, in the program's order."""
    call = program.call(ProgramRequest.model_construct(inputs=inputs, outputs=None), read, limits)
    given = program.by_name(inputs)
    return call, [name for name in program.declared if name in given]


def paired_by_name(
    names: Sequence[str], aliases: Aliases, others: Collection[str], other_aliases: Aliases
) -> dict[str, str]:
    """The other side's tensor for each of these, or nothing unless all have one.

    Aliases come first, since a converter numbers a signature's tensors in no fixed order.
    """
    by_alias = {alias: other for other in others for alias in other_aliases.of(other)}
    theirs = {other: other for other in others} | by_alias
    found = {name: next((theirs[each] for each in (*aliases.of(name), name) if each in theirs), None) for name in names}
    paired = {name: other for name, other in found.items() if other is not None}
    return paired if len(set(paired.values())) == len(names) else {}


def call_with_same_inputs(
    program: Program, call: Call, names: Sequence[str], aliases: Aliases, read: Reader, limits: Limits
) -> tuple[Call, dict[str, str]]:
    """Inputs go by name if the program has all the names, and else by position. Also gives its name for each."""
    paired = paired_by_name(names, aliases, program.declared, program.input_aliases)
    if not paired and len(program.required) != len(names):
        raise ArityMismatch(f"takes {len(program.required)} inputs, whereas this one takes {len(names)}")
    paired = paired or dict(zip(names, program.required, strict=True))
    inputs = {
        program.input_aliases.unambiguous(other): _fit_to_shape(call.inputs[own], program.declared[other].shape)
        for own, other in paired.items()
    }
    other_call, _ = call_of(program, inputs, read, limits)
    return other_call, paired


def _fit_to_shape(given: Input, declared: Sequence[int | None] | None) -> Input:
    """A converter may move an image's channels, or add or drop axes of size 1."""
    if isinstance(given, Scalar) or declared is None:
        return given
    shape = tuple(
        given.shape[0] if size is None and not axis and given.shape else size for axis, size in enumerate(declared)
    )
    for array in () if None in shape or shape == given.shape else layouts(given.values, shape):  # type: ignore[arg-type]
        if array.ndim == given.values.ndim or array.squeeze().shape == given.values.squeeze().shape:
            return given._replace(shape=array.shape, array=array)
    return given


class Dump:
    """A device's values for some of a program's tensors. Those of weights are ignored."""

    def __init__(self, observed: Mapping[str, Any], program: Program, read: Reader, limits: Limits) -> None:
        limits.enforce_program_nodes(len(observed) // 2)
        known, self._read = dict.fromkeys([*program.tensor_names, *program.current_output_names(read, limits)]), read
        if unknown := [name for name in observed if name and name not in known]:  # LiteRT's scratch has no name.
            hint = suggestion(unknown[0], known)
            raise InvalidRequest(f"the program has no tensor {listing(map(quote, unknown), 'or')}{hint}", ("observed",))
        with about("observed", "observed"):
            observed = program.aliases.resolve_keys(dict(observed))
        self._observed: dict[str, Any] = {}
        for name, document in observed.items():
            with about(f"observed {quote(name)}", "observed", name):
                self._observed[name] = (
                    read(document) if type(document) is dict or hasattr(document, "shape") else document
                )
        self.inputs = {
            program.input_aliases.unambiguous(name): observed[name] for name in program.declared if name in observed
        }

    def counterparts(self, run: Run) -> dict[str, Counterpart]:
        found = {}
        for name in [name for name in self._observed if name in run.tensors]:
            with about(f"observed {quote(name)}", "observed", name):
                found[name] = Counterpart(name, self._as_expected(self._observed[name], run.tensors[name]))
        if not found.keys() & run.steps.keys():
            raise InvalidRequest("observed has no node's result, so there is nothing to compare", ("observed",))
        return found

    def _as_expected(self, given: Any, expected: Tensor) -> Array:
        """Bare values take the expected dtype, and a flat dump the expected shape."""
        tensor = given if isinstance(given, Tensor) else self._read({"dtype": expected.dtype, "data": given})
        assert isinstance(tensor, Tensor)
        if tensor.dtype is not expected.dtype:
            raise DTypeMismatch(f"is {tensor.dtype}, but the program gives {expected.dtype}")
        sizes = tensor.values.squeeze().shape
        if sizes not in (expected.values.squeeze().shape, (expected.values.size,)):
            raise ShapeMismatch(f"has shape {show(tensor.shape)}, but the program gives {show(expected.shape)}")
        return tensor.values.reshape(expected.shape)

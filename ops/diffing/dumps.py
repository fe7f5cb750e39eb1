"""A device's values for some of a program's tensors."""

from collections.abc import Mapping
from typing import Any

from tensorops.ops.diffing.quantization import Values
from tensorops.ops.diffing.run import Run
from tensorops.ops.graphs.calls import Reader
from tensorops.ops.programs import Program
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import DTypeMismatch, InvalidRequest, ShapeMismatch
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, listing, quote, suggestion
from tensorops.schemas.tensors import Tensor, show


class Dump:
    """The values of weights are ignored."""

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

    def tensors(self, run: Run) -> dict[str, Values]:
        found = {}
        for name in [name for name in self._observed if name in run.tensors]:
            with about(f"observed {quote(name)}", "observed", name):
                found[name] = (own := run.tensors[name])._replace(
                    array=self._as_expected(self._observed[name], own.array)
                )
        if not found.keys() & run.steps.keys():
            raise InvalidRequest("observed has no node's result, so there is nothing to compare", ("observed",))
        return found

    def _as_expected(self, given: Any, expected: Array) -> Array:
        """Bare values take the expected dtype, and a flat dump the expected shape."""
        dtype = DType.of(expected.dtype)
        tensor = given if isinstance(given, Tensor) else self._read({"dtype": dtype, "data": given})
        assert isinstance(tensor, Tensor)
        if tensor.dtype is not dtype:
            raise DTypeMismatch(f"is {tensor.dtype}, but the program gives {dtype}")
        sizes = tensor.values.squeeze().shape
        if sizes not in (expected.squeeze().shape, (expected.size,)):
            raise ShapeMismatch(f"has shape {show(tensor.shape)}, but the program gives {show(expected.shape)}")
        return tensor.values.reshape(expected.shape)

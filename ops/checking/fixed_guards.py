"""Finding a check on values that every call of a program would fail, such as that of a fixed index out of range."""

from tensorops.ops import reference
from tensorops.ops.checking.checker import check
from tensorops.ops.checking.dry_runs import MOST_SUPPOSED, unconditional_part
from tensorops.ops.checking.oracles import NotWithoutRunning, SupposingOracle
from tensorops.ops.devices import Devices
from tensorops.ops.graphs.graph import Call
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.symbolic import Size, hint, is_symbolic
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning.folding import LARGEST_FOLDED
from tensorops.ops.reference.structural import guard
from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import UNKNOWN

_HINT, _MACHINE_LIMIT = 48, 2**48


def require_fixed_guards_pass(call: Call, devices: Devices, limits: Limits) -> None:
    """Raises the error of a guard that reads only constants, unless other sizes might have made other constants."""
    oracle = SupposingOracle(call.arrays, devices, limits, [_HINT] * MOST_SUPPOSED)
    try:
        results = check(unconditional_part(call), devices, limits, oracle)
    except (TensorOpsError, NotWithoutRunning, TypeError):
        return
    symbols, varying = oracle.symbols, set[Value]()
    for value in in_dependency_order([result.value for result in results]):
        if value.primitive is Structural.GUARD and value.operands[1] not in varying:
            try:
                refused = reference.evaluate(value.operands[1])  # It fixes any size that it reads.
            except TypeError:
                return
            if oracle.inputs_read or symbols.has_fixed_a_size or any(map(_may_have_cut, symbols.comparisons)):
                return
            guard(refused, refused, error=value.params["error"], sizes=[*map(hint, value.params["sizes"])])
        if not (_is_small_and_fixed(value) and varying.isdisjoint(value.operands)):
            varying.add(value)


def _may_have_cut(comparison: tuple[Size, str, bool]) -> bool:
    """As when a slice stops at the end of an axis. Holding a size to a limit of the machine's does not count."""
    difference, relation, _ = comparison
    return relation != "==" and abs(difference.hint) < _MACHINE_LIMIT


def _is_small_and_fixed(value: Value) -> bool:
    if value.primitive in (Structural.INPUT, Structural.SIZES, Structural.LOOP) or is_symbolic(*value.shape):
        return False
    return UNKNOWN not in value.shape and value.size <= LARGEST_FOLDED

"""What depends on a program's weights alone is computed once, and is a leaf of its plans."""

from collections.abc import Sequence

from tensorops.ops.ir.primitives import TRAITS, VIEWS, Category, Elementwise, Structural
from tensorops.ops.ir.value import Value

# None of these can fail, so none has to wait for a guard.
_PREPARED = VIEWS | {Structural.CONCAT, Structural.REDUCE, *Elementwise} - {Elementwise.POWER}
_WIDENING = 4  # A product's weights may grow from int8 to float32.


def prepared_values(order: Sequence[Value], outputs: Sequence[Value]) -> set[Value]:
    """Those to compute ahead. Together they take no more than a few times the weights' own memory."""
    source_bytes: dict[Value, int] = {}
    for value in order:
        if value.primitive is Structural.CONSTANT:
            source_bytes[value] = value.nbytes
        is_known = value.primitive in _PREPARED and all(map(source_bytes.__contains__, value.operands))
        if is_known and value.size and not value.is_symbolic:
            source_bytes[value] = max(map(source_bytes.__getitem__, value.operands))
    room = (_WIDENING + 1) * sum(value.nbytes for value in order if value.primitive is Structural.CONSTANT)

    prepared, needed, factors = set[Value](), set(outputs), set[Value]()
    written = set(map(_under_reshapes, outputs))
    for value in filter(needed.__contains__, reversed(order)):
        if value in source_bytes and value.operands and _under_reshapes(value) not in written:
            growth = _WIDENING if value in factors else 0 if value.primitive in VIEWS else 1
            if value.nbytes <= min(growth * source_bytes[value], room):
                prepared.add(value)
                room -= value.nbytes
                continue
        needed.update(value.operands)
        if TRAITS[value.primitive].category is Category.CONTRACTION:
            factors.add(value.operands[1])
    return prepared


def _under_reshapes(value: Value) -> Value:
    while value.primitive is Structural.RESHAPE:
        value = value.operands[0]
    return value

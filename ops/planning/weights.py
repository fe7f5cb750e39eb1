"""What depends on a program's weights alone is computed once, and is a leaf of its plans."""

from collections.abc import Sequence

from tensorops.ops.ir.blocks import blocks_of, is_unpacking, under_reshapes
from tensorops.ops.ir.primitives import TRAITS, VIEWS, Category, Elementwise, Structural
from tensorops.ops.ir.value import Value

# None of these can fail, so none has to wait for a guard.
_PREPARED = VIEWS | {Structural.CONCAT, Structural.REDUCE, *Elementwise} - {Elementwise.POWER}
_WIDENING = 4  # A product's weights may grow from int8 to float32.


def prepared_values(order: Sequence[Value], outputs: Sequence[Value]) -> dict[Value, int]:
    """Those to compute ahead, and their bytes. Together they take no more than a few times the weights' own memory.

    Weights of under 8 bits never grow. Where only products read them in blocks, those unpack them on the way.
    """
    source_bytes: dict[Value, int] = {}
    for value in order:
        if value.primitive is Structural.CONSTANT:
            source_bytes[value] = value.nbytes
        is_known = value.primitive in _PREPARED and all(map(source_bytes.__contains__, value.operands))
        if is_known and value.size and not value.is_symbolic:
            source_bytes[value] = 0 if is_unpacking(value) else max(map(source_bytes.__getitem__, value.operands))
    room = (_WIDENING + 1) * sum(value.nbytes for value in order if value.primitive is Structural.CONSTANT)

    prepared, needed, factors, others = dict[Value, int](), set(outputs), set[Value](), set[Value]()
    written = set(map(under_reshapes, outputs))
    for value in filter(needed.__contains__, reversed(order)):
        if value in source_bytes and value.operands and under_reshapes(value) not in written:
            growth = _WIDENING if value in factors else 0 if value.primitive in VIEWS else 1
            blocks = None if value in others else blocks_of(value)
            if (nbytes := (blocks or value).nbytes) <= (room if blocks else min(growth * source_bytes[value], room)):
                prepared[value] = nbytes
                room -= nbytes
                continue
        needed.update(value.operands)
        is_product = TRAITS[value.primitive].category is Category.CONTRACTION
        factors.update(value.operands[1:] if is_product else ())
        others.update(value.operands[:1] if is_product and value.size else value.operands)
    return prepared

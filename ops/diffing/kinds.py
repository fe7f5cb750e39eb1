"""What an op does, whatever its dialect calls it and whether or not it is quantised."""

import re
from enum import Enum
from functools import lru_cache


class Kind(Enum):
    """Each value is a pattern for an op's `plain_name`."""

    PRODUCT = r".*(conv|matmul|gemm|fullyconnected|einsum).*"
    PRODUCTS = r".*(attention|lstm|gru|rnn)"
    """One op for what another model may write out as several products."""
    CONVERSION = r"(de|dynamic)?quantize(linear)?|cast|astype|rescale"
    COPY = r"identity|dropout|reshape|flatten|(un)?squeeze|expanddims|transpose|permutedims"
    CLAMP = r"relu(6|n1to1|0to1)?|clip|clamp"
    SELECTION = r"pad|maxpool(2d)?|concat(enation)?"
    OTHER = r".*"


def plain_name(op: str) -> str:
    return re.sub(r"^.*?\.|@.*|qlinear|quantized|_", "", op.lower())


@lru_cache(1024)
def kind_of(op: str) -> Kind:
    return next(kind for kind in Kind if re.fullmatch(kind.value, plain_name(op), re.DOTALL))

"""The reference computes a large elementwise primitive in blocks, between which it can be cancelled."""

import ml_dtypes
import numpy as np
import pytest

from tensorops.ops import reference
from tensorops.ops.cancellation import Abandoned, within
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import TRUSTED


def leaf(array):
    return Value(Structural.INPUT, (), DType.of(array.dtype), array.shape)


def test_operands_broadcast_across_blocks():
    a, b = np.arange(2 * 1_000_003, dtype=np.int32).reshape(2, -1, 1), np.array([5, -7, 11], np.int32)
    np.testing.assert_array_equal(reference.function(leaf(a) - leaf(b), TRUSTED)(a, b), a - b, strict=True)


def test_a_slow_cast_can_be_cancelled():
    x = np.arange(5_000_000) % 256
    cast = reference.function(leaf(x).to(DType.BFLOAT16), TRUSTED)
    assert cast(x).tobytes() == x.astype(ml_dtypes.bfloat16).tobytes()
    with pytest.raises(Abandoned):
        within(0, lambda: cast(x))

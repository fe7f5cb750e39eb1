"""Checking results across processes: the same dtype, shape and bits, but for the sign of a float32 zero."""

import hashlib

import numpy as np

from benchmarks.harness.rows import Missing


def fingerprint(array: np.ndarray) -> str:
    if array.dtype == np.float32:
        array = array + np.float32(0)  # ONNX Runtime's Where turns -0 into 0, which is no reason to leave it out.
    bits = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return f"{array.dtype.name}{list(array.shape)} {hashlib.sha256(bits).hexdigest()[:16]}"


def require_equal(found: str, expected: str) -> None:
    if found != expected:
        raise Missing(f"wrong result: {found}, where NumPy gives {expected}")

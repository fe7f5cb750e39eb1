"""NumPy's .npz: a zip file of .npy arrays."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidTensor, MalformedBody, TensorOpsError
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import Tensor, clean_bools

MAGIC = b"PK\x03\x04"


def names(body: bytes | memoryview) -> list[str]:
    with _opened(body) as archive:
        found = [name.removesuffix(".npy") for name in archive.zip.namelist() if name.endswith(".npy")]
    if not found:
        raise MalformedBody("this zip file holds no .npy arrays; from a spreadsheet, save as CSV")
    return found


def decode(body: bytes | memoryview, limits: Limits, wanted: Sequence[str]) -> dict[str, Array]:
    with _opened(body) as archive:
        nbytes = sum(archive.zip.getinfo(f"{name}.npy").file_size for name in wanted)
        limits.enforce("max_body_bytes", nbytes, "the .npz file unpacks to {} bytes")
        return {name: clean_bools(Tensor.of(archive[f"{name}.npy"]).values) for name in wanted}


@contextmanager
def _opened(body: bytes | memoryview) -> Iterator[Any]:
    try:
        with np.load(io.BytesIO(body), allow_pickle=False) as archive:
            yield archive
    except TensorOpsError:
        raise
    except (ValueError, MemoryError) as reason:
        raise InvalidTensor(f"the array cannot be read: {quote(str(reason))}") from None
    except Exception:  # NumPy passes on whatever unzipping and evaluating a header raise.
        raise MalformedBody("the .npz file is damaged") from None

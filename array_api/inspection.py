"""What the namespace says of itself."""

from typing import Any

from tensorops.array_api.array_object import Dtype
from tensorops.array_api.dtypes import Kind, float64, int64, isdtype
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import TRUSTED


class Info:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": TRUSTED.max_rank}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> tuple[str, ...]:
        """The one that every machine has. `Client.list_devices` gives a service's."""
        return ("cpu",)

    def default_dtypes(self, *, device: str | None = None) -> dict[str, Dtype]:
        return {"real floating": float64, "integral": int64, "indexing": int64}

    def dtypes(self, *, device: str | None = None, kind: Kind | None = None) -> dict[str, Dtype]:
        """The standard's dtypes, which do not include float16 and bfloat16."""
        standard = {dtype.value: dtype.numpy for dtype in DType if not dtype.is_half}
        return {name: dtype for name, dtype in standard.items() if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> Info:
    """The namespace's capabilities, devices and dtypes."""
    return Info()

"""The devices that tensors can be placed on."""

from tensorops.schemas.errors import DeviceUnavailable
from tensorops.schemas.messages import listing
from tensorops.schemas.replies import DeviceEntry


class Devices:
    """The CPU, and some virtual IPUs: their placement rules are enforced, and their arithmetic runs on the CPU."""

    def __init__(self, ipus: int) -> None:
        entries = [DeviceEntry(name="cpu", emulated=False, tile_sets=[])]
        entries += [DeviceEntry(name=f"ipu:{n}", emulated=True, tile_sets=["compute", "io"]) for n in range(ipus)]
        self.entries = {entry.name: entry for entry in entries}

    def require(self, name: str | None) -> None:
        if name is not None and name not in self.entries:
            more = "; TENSOROPS_IPUS sets how many IPUs there are" if name.startswith("ipu:") else ""
            raise DeviceUnavailable(f"there is no device {name}; use {listing(self.entries, 'or')}{more}")

"""The devices that tensors can be placed on."""

import contextlib
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

from tensorops.ops.backends import Executable, HostBackend, cuda
from tensorops.ops.backends.cuda.gpus import Found, Gpu, find_gpus
from tensorops.ops.backends.weights import Weights
from tensorops.ops.planning.plan import Plan
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.errors import DeviceUnavailable
from tensorops.schemas.messages import listing
from tensorops.schemas.replies import DeviceEntry, GpuMemory

log = logging.getLogger("tensorops.devices")


class Devices:
    """The CPU, the GPUs, and some virtual IPUs, whose placement rules are enforced and whose arithmetic is the CPU's.

    As a back end, it runs each step where that is placed. GPUs are looked for only when something asks about them.
    """

    def __init__(self, settings: EngineSettings, host: HostBackend, run: Callable[[Any], Any] | None = None) -> None:
        self.run = run
        """The engine's, for a loop whose body is planned as it runs."""
        self._settings, self._host = settings, host
        tile_sets = ["compute", "io"]
        entries = [DeviceEntry(name="cpu", emulated=False, tile_sets=[])]
        entries += [DeviceEntry(name=f"ipu:{n}", emulated=True, tile_sets=tile_sets) for n in range(settings.ipus)]
        self._on_host = {entry["name"]: entry for entry in entries}

    def require(self, name: str | None) -> None:
        if name is None or name in self._on_host:
            return
        if not name.startswith("cuda:"):
            raise self._missing(name, "TENSOROPS_IPUS sets how many IPUs there are")
        self._gpu(name)

    def compile(self, plan: Plan, weights: Weights | None = None) -> Executable:
        if plan.uses_a_gpu:
            return cuda.compile_placed(plan, self._host, self._gpu)
        return self._host.compile(plan, weights)

    def warm_up(self) -> None:
        gpus = self._found.gpus  # first, or a request might have to import CuPy
        self._host.warm_up()
        for name in gpus:
            try:
                cuda.warm_up(self._gpu(name))
            except Exception:  # The other devices still serve, and a call on this one gets its own error.
                log.exception("%s could not be warmed up", name)

    def entries(self) -> list[DeviceEntry]:
        """Every device that can be used now. This blocks."""
        entries = [*self._on_host.values()]
        for name, by_kind in self.gpu_memory().items():
            memory = cast(GpuMemory, {f"{kind}_bytes": nbytes for kind, nbytes in by_kind.items()})
            model = self._gpu(name).model
            entries.append(DeviceEntry(name=name, emulated=False, tile_sets=[], model=model, memory=memory))
        return entries

    def gpu_memory(self) -> dict[str, dict[str, int]]:
        """`Gpu.memory` of each GPU that can be used now. This blocks, but opens no context."""
        found = {}
        for name in self._found.gpus:
            with contextlib.suppress(DeviceUnavailable):
                found[name] = self._gpu(name).memory()
        return found

    def forget_removed(self) -> None:
        """Free the GPUs' copies of resident tensors that have been replaced or deleted."""
        for gpu in self._found.gpus.values() if "_found" in vars(self) else ():
            gpu.residents.forget_removed()

    @cached_property
    def _found(self) -> Found:
        return find_gpus(self._settings.cuda_memory_bytes, self._settings.cuda_memory_share)

    def _gpu(self, name: str) -> Gpu:
        if (gpu := self._found.gpus.get(name)) is None:
            raise self._missing(name, self._found.remedy)
        gpu.require_supported()
        return gpu

    def _missing(self, name: str, remedy: str) -> DeviceUnavailable:
        names = ["cpu", *self._found.gpus] if name.startswith("cuda:") else list(self._on_host)
        return DeviceUnavailable(f"there is no device {name}; use {listing(names, 'or')}; {remedy}")

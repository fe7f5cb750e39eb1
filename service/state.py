"""What one worker process holds for as long as it serves."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tensorops.ops.engine import Engine
from tensorops.service.admission import Admission
from tensorops.service.metrics import Metrics
from tensorops.service.settings import Settings


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.engine = Engine(settings, on_compiled=lambda outcome: self.metrics.compiles.labels(outcome).inc())
        self.admission = Admission(settings, self.metrics)
        self.warm = threading.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        threading.Thread(target=self._warm_up, name="tensorops-warm-up", daemon=True).start()
        await asyncio.to_thread(self.warm.wait, 0.5)  # With a warm cache, the first probe then already says ready.
        try:
            yield
        finally:
            self.admission.close()

    def _warm_up(self) -> None:
        self.engine.backend.warm_up()
        self.warm.set()

import gc
import os
from pathlib import Path

for name in [name for name in os.environ if name.startswith("TENSOROPS_")]:
    del os.environ[name]
os.environ["TENSOROPS_CACHE_DIR"] = str(Path(__file__).parent.parent / ".kernel_cache")
gc.set_threshold(50_000)  # With thousands of tests collected, frequent collections take a good part of the run.

import hypothesis  # noqa: E402
import pytest  # noqa: E402
from hypothesis.internal.conjecture import providers  # noqa: E402

from support.engines import engine_with  # noqa: E402
from support.servers import Server, in_process  # noqa: E402
from tensorops.client import Client  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws literals from whichever of our modules are loaded, so the examples would vary with the order of
# the tests. It has no setting for that.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(scope="session")
def reference():
    return engine_with(backend="reference")


@pytest.fixture(scope="session")
def tuned():
    """The CPU back end with its common kernels loaded, and no others."""
    engine = engine_with(threads=3, max_kernels=0)
    engine.backend.warm_up()
    return engine


@pytest.fixture(scope="session")
def http(tmp_path_factory):
    """An httpx client of an application in this process."""
    with in_process(data_dir=tmp_path_factory.mktemp("data")) as client:
        yield client


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """`tensorops serve` in a process of its own, with default settings."""
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.url) as connected:
        yield connected

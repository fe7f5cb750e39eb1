import pytest

from support.runtimes import Runtimes


@pytest.fixture(scope="session")
def runtimes():
    started = Runtimes()
    yield started
    started.close()

import pytest

from support.browser import chromium, unreliable_proxy


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as started:
        yield started


@pytest.fixture
def proxy(http):
    with unreliable_proxy(http) as started:
        yield started

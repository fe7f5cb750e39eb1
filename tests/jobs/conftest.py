from contextlib import closing

import pytest

from support.jobs import Bench


@pytest.fixture
def bench(tmp_path):
    with closing(Bench(tmp_path)) as opened:
        yield opened

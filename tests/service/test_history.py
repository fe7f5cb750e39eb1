"""Many callers on two workers, under SIGKILL and with backups. support/histories.py has the model."""

import time
from itertools import count

import pytest

from support.folders import opened
from support.histories import Scalars, Step, Tables, is_linearizable, record
from support.servers import Server
from tensorops import ops
from tensorops.service.cli import main
from tensorops.service.store.folder.backup import back_up


def test_the_check_finds_half_a_change_and_a_lost_update():
    move, renew = Step("move", 0, 1, None, 0, 3), Step("renew", 0, 0, None, 1, 2)
    assert is_linearizable(Scalars, [[move], [Step("read", 0, 0, [1, -1], 1, 2)]])
    assert not is_linearizable(Scalars, [[move], [Step("read", 0, 0, [0, -1], 1, 2)]])
    assert not is_linearizable(Scalars, [[move], [renew, Step("read", 0, 0, [0, -1], 4, 5)]])


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [Scalars, Tables])
def test_the_history_is_that_of_one_request_at_a_time(tmp_path, scenario):
    copies = (tmp_path / f"backup-{number}" for number in count())

    def kill():
        server.kill()
        server.start(until="/healthz")

    def read_a_backup():
        began, copy = time.monotonic(), next(copies)
        back_up(server.data_dir, copy, lambda done, total: None)
        ended = time.monotonic()
        assert main(["verify", "--data-dir", str(copy)]) == 0
        with opened(copy) as tensors:
            views = [ops.evaluate(scenario.view.format("x"), x=tensors.get(name).tensor.values) for name in "ab"]
        return Step("read", 0, 0, [tuple(view.tolist()) if view.ndim else view.item() for view in views], began, ended)

    with Server(tmp_path, "--workers", 2) as server:
        histories = record(scenario, [server.url], 100, [read_a_backup, kill] * 2 + [read_a_backup])
    assert len(histories[-1]) == 3
    assert is_linearizable(scenario, histories)

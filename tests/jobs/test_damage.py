"""A wrong bit in what a job keeps is never served, and `verify` names it."""

import sqlite3
from contextlib import closing

import pytest

from support.jobs import Bench
from tensorops.schemas.errors import Unavailable
from tensorops.service.cli import main


@pytest.fixture
def bench(tmp_path):
    made = Bench(tmp_path)
    made.run({"expr": "arange(100)", "outputs": [{"store": "t"}]})
    made.manager.programs.put("p", {"expr": "x + y + z", "inputs": {"x": {}, "y": {}, "z": [7] * 100}})
    yield made
    made.close()


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def verified(bench, capsys):
    return main(["verify", "--data-dir", str(bench.settings.data_dir)]), capsys.readouterr().out


@pytest.mark.parametrize(
    ("part", "named"),
    [("items", "item 0"), ("refs", "the tensor 't'"), ("programs", "a program"), ("results", "the result of item 0")],
)
def test_a_file(bench, capsys, part, named):
    job = bench.submit({"program": "p", "inputs": {"x": {"ref": "t"}, "y": [[each] for each in range(20_000)]}})
    if part == "results":
        bench.work()
    assert verified(bench, capsys)[0] == 0
    (file,) = (bench.settings.data_dir / "jobs" / job / part).iterdir()
    file.write_bytes(flipped(file.read_bytes()))
    status, said = verified(bench, capsys)
    assert (status, f"{named} of the job {job}: it does not match its checksum" in said) == (1, True)
    bench.work()
    with pytest.raises(Unavailable, match="damaged"):
        bench.manager.result(job, 0)


def test_a_row(bench, capsys):
    bench.finish(job := bench.submit({"expr": "arange(100)"}))
    with closing(sqlite3.connect(bench.settings.job_database)) as connection, connection:
        connection.create_function("flipped", 1, flipped)
        connection.execute("UPDATE tensorops_items SET result = flipped(result) WHERE job = ?", (job,))
    assert f"the result of item 0 of the job {job}" in verified(bench, capsys)[1]
    with pytest.raises(Unavailable, match="damaged"):
        bench.manager.result(job, 0)

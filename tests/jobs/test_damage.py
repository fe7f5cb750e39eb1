"""A wrong bit in what a job keeps is never served, and `verify` names it."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from support.jobs import Bench
from support.tensors import wire
from tensorops.schemas.errors import Unavailable
from tensorops.service.cli import main


@pytest.fixture
def bench(tmp_path):
    made = Bench(tmp_path)
    made.run({"expr": "arange(100)", "outputs": [{"store": "t"}]})
    made.put_program("p", {"expr": "x + y + z[0]", "inputs": {"x": {}, "y": {}, "z": wire(np.ones(9000, int))}})
    yield made
    made.close()


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def verified(bench, capsys):
    return main(["verify", "--data-dir", str(bench.settings.data_dir)]), capsys.readouterr().out


@pytest.mark.parametrize(
    ("table", "column", "named"),
    [
        ("items", "blob", "item 0"),
        ("tensors", "blob", "the tensor 't'"),
        ("programs", "weights", "the program 'p'"),
        ("items", "blob", "the result of item 0"),
    ],
)
def test_a_file(bench, capsys, table, column, named):
    job = bench.submit({"program": "p", "inputs": {"x": {"ref": "t"}, "y": [[each] for each in range(20_000)]}})
    if "result" in named:
        bench.work()
    assert verified(bench, capsys)[0] == 0
    storage = bench.manager.queue if table == "items" else bench.manager.tensors.storage
    ((blob,),) = storage.database.query(f"SELECT DISTINCT {column} FROM tensorops_{table} WHERE {column} NOT NULL")
    file = storage.blobs.path(blob)
    file.write_bytes(flipped(file.read_bytes()))
    status, said = verified(bench, capsys)
    assert (status, f"{named} of the job {job}: the block at" in said) == (1, True)
    bench.work()
    with pytest.raises(Unavailable, match="damaged"):
        bench.manager.result(job, 0)


@pytest.mark.parametrize("change", ["body = flipped(body)", "checksum = NULL"])
def test_a_row(bench, capsys, change):
    bench.finish(job := bench.submit({"expr": "arange(100)"}))
    with closing(sqlite3.connect(bench.settings.job_database)) as connection, connection:
        connection.create_function("flipped", 1, flipped)
        connection.execute(f"UPDATE tensorops_items SET {change} WHERE job = ?", (job,))
    assert f"the result of item 0 of the job {job}" in verified(bench, capsys)[1]
    with pytest.raises(Unavailable, match="damaged"):
        bench.manager.result(job, 0)

"""A data folder, opened without a server."""

import contextlib
import sqlite3

from tensorops.service.settings import Settings
from tensorops.service.store.folder.opening import DataFolder
from tensorops.service.store.programs.changes import Change, Draft
from tensorops.service.store.tensors.residents import Tensors

_COUNTED = ("tensors", "patches", "programs", "program_names", "replies", "jobs", "items", "blobs")
_USES = [
    *((table, "blob") for table in ("tensors", "patches", "programs", "replies", "items")),
    ("programs", "weights"),
]


@contextlib.contextmanager
def opened(path, **settings):
    with contextlib.closing(DataFolder(Settings(data_dir=path, **{"sync": False, **settings}))) as folder:
        yield Tensors(folder.store, path)


def put_program(programs, settings, name, definition):
    Change(programs, name, settings).put(Draft.of(programs.check(name, definition), definition, digest=""))


def sql(file, script, *values):
    with contextlib.closing(sqlite3.connect(file, timeout=30)) as connection, connection:
        return connection.execute(script, values).fetchall()


def assert_accounted(query):
    """The totals are those of the rows, and each blob has as many uses as there are rows with it."""
    counted = " + ".join(f"(SELECT coalesce(sum(counted), 0) FROM tensorops_{table})" for table in _COUNTED)
    tensors = "(SELECT count(*) FROM tensorops_tensors WHERE owner >= '0')"
    totals = (
        f"SELECT coalesce(sum(bytes), 0) - ({counted}), coalesce(sum(tensors), 0) - {tensors} FROM tensorops_totals"
    )
    assert tuple(query(totals)[0]) == (0, 0)
    uses = " UNION ALL ".join(f"SELECT {column}, 1 FROM tensorops_{table}" for table, column in _USES)
    balance = f"SELECT name, -uses AS uses FROM tensorops_blobs UNION ALL {uses}"
    assert not query(f"SELECT name FROM ({balance}) AS b WHERE name IS NOT NULL GROUP BY name HAVING sum(uses) != 0")
    assert not query("SELECT 1 FROM tensorops_blobs WHERE uses < 1")
    assert not query("SELECT 1 FROM tensorops_patches WHERE base NOT IN (SELECT name FROM tensorops_blobs)")
    assert not query("SELECT 1 FROM tensorops_parts WHERE blob NOT IN (SELECT name FROM tensorops_blobs)")

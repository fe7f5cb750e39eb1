"""Running jobs without a server, and the raster job that the recovery tests interrupt."""

import threading

import numpy as np

from support.folders import assert_accounted, put_program
from support.servers import wait_for
from tensorops import ops
from tensorops.service.jobs.items.submission import Submission
from tensorops.service.jobs.workers.worker import Worker
from tensorops.service.settings import Settings

TIGHT = 2**21  # a job memory so small that modest tensors stream in many chunks
RASTER = "nanmean(where(stack < 60000, astype(stack, float32), nan), axis=0)"
SLOW = "sin(1e30 * " * 6 + "astype(x, float64)" + ")" * 6  # Large angles are the slowest.


class Bench:
    """A manager and a worker in this process."""

    def __init__(self, folder, name="worker", **settings):
        self.root = folder / "root"
        self.root.mkdir(exist_ok=True)
        self.settings = Settings(
            **{
                "data_dir": folder / "data",
                "allow_root": [str(self.root)],
                "job_memory_bytes": TIGHT,
                "sync": False,
                **settings,
            }
        )
        self.worker = Worker(self.settings, name, threading.Event())
        self.manager, self.leases = self.worker._manager, self.worker._leases
        self.programs = self.manager._in_store.programs

    def submit(self, *items):
        return submit(self.manager, *items)

    def plan_of(self, item):
        checker = self.manager.checker
        return checker.check(item, Submission([], checker, self.manager.pins("job"), None)).plan

    def work(self):
        while lease := self.leases.take():
            self.worker._serve(lease)

    def finish(self, job):
        """Work until it has ended, through any pauses between tries."""
        return wait_for(lambda: self.work() or ((now := self.manager.jobs.get(job)).finished_at and now))

    def run(self, item):
        job = self.submit(item)
        self.work()
        return self.manager.result(job, 0)["outputs"]

    def fetch(self, job, **page):
        entries, _ = self.manager.results(job, **{"start": 0, "limit": 1000, **page})
        self.manager.record_fetched(job, entries)

    def kept(self):
        """The jobs that are left after tidying."""
        self.manager.tidy()
        return {job for (job,) in self.sql("SELECT id FROM tensorops_jobs")}

    def sql(self, statement, *values):
        return self.manager.queue.database.execute(statement, *values)

    def put_program(self, name, definition):
        put_program(self.programs, self.settings, name, definition)

    def state(self, job):
        return self.manager.jobs.get(job)

    def saved(self, name, array):
        np.save(self.root / name, array)
        return {"uri": name}

    def close(self):
        for storage in (self.manager.queue, self.manager.tensors.storage):
            assert_accounted(storage.database.query)
        self.worker._folder.close()


def submit(manager, *items):
    return manager.with_room().check({"items": list(items)})(None).id


def slow_item(uri_in, uri_out):
    return {"expr": f"{SLOW}, sum({SLOW}, axis=0)", "inputs": {"x": {"uri": uri_in}}, "outputs": [{"uri": uri_out}]}


def slow_input():
    x = np.random.default_rng(0).integers(0, 60000, (8, 400, 1000), np.uint16)
    return x, ops.evaluate(SLOW, x=x)


def wait_until_under_way(client, job, fraction=0.05):
    seen = wait_for(lambda: (now := client.get_job(job))["progress"]["fraction"] >= fraction and now)
    assert seen["state"] == "running", "the job ended before it could be interrupted"
    return seen["progress"]["fraction"]

"""From launching `tensorops serve` to the first success of /readyz."""

from collections.abc import Iterator

from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.servers import launch


def measure(run: Run) -> Iterator[Row]:
    for cache, limit, starts in (("warm", 3, run.rounds), ("empty", 5, 3)):
        if not run.wants(case := f"ready, {cache} kernel cache"):
            continue
        figures = Figures(case)
        with figures.attempt(OURS):
            for _ in range(starts):
                with launch.tensorops(run, **({"cache_dir": run.folder()} if cache == "empty" else {})) as server:
                    figures.add(OURS, server.seconds_to_ready)
                    figures.add("limit", limit)
        yield figures.within("limit", times=1)

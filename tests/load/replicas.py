"""`replicas.py [SECONDS]`: support/chaos.py with one seed after another."""

import sys
import tempfile
import time
from collections import Counter
from itertools import count
from pathlib import Path

from support import backing, chaos
from support.histories import Scalars, Tables


def main(seconds):
    end, steps, statuses, upsets = time.monotonic() + seconds, 0, Counter(), 0
    with (
        tempfile.TemporaryDirectory() as name,
        backing.Postgres(Path(name, "log")) as postgres,
        backing.s3(Path(name)) as fs,
    ):
        for seed in count():
            (folder := Path(name, f"round{seed}")).mkdir()
            schedule, scenario = chaos.schedule(seed), (Tables, Scalars)[seed % 2]
            taken, answered = chaos.run(
                postgres, fs, chaos.new_store(postgres, folder.name), folder, scenario, schedule, 100
            )
            steps, statuses, upsets = steps + taken, statuses + answered, upsets + len(schedule)
            if time.monotonic() > end:
                break
    print(f"{upsets} pauses and kills: the noisy team's {steps:,} steps were linearizable, and nothing was orphaned.")
    print(
        "The quiet team's answers, all in time: " + ", ".join(f"{n:,} times {status}" for status, n in statuses.items())
    )


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 600)

"""Measure tensorops against its peers and its targets. Peers are installed on first use, under $BENCH_PEERS."""

import argparse
import importlib
import json
import pkgutil
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import suites
from benchmarks.harness import environments, machine, report
from benchmarks.harness.environments import PROJECT, ROOT
from benchmarks.harness.processes import Process
from benchmarks.harness.rows import Missing, Row
from benchmarks.harness.run import Run

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def main() -> int:
    """A missed target is a finding, not a failure. The run fails if tensorops itself could not be measured."""
    options = _options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children are stopped
    environments.python(PROJECT)
    described = {"Command": f'make bench ARGS="{shlex.join(sys.argv[1:])}"', **machine.describe()}
    measured, sections = {}, []
    with tempfile.TemporaryDirectory(prefix="tensorops-bench-") as scratch:
        run = Run(Path(scratch), options.only, options.quick, options.rounds or (3 if options.quick else 5))
        for name in options.suites or SUITES:
            suite = importlib.import_module(f"{suites.__name__}.{name}")
            if rows := list(suite.measure(run)):
                measured[name] = rows
                sections.append(report.suite(name, suite.__doc__, rows))
                print(sections[-1], flush=True)
    if not measured:
        sys.exit("no case has such a name")
    described["Length"] = f"{run.rounds} rounds, {run.elapsed:.0f} s"
    sections.append(report.setting(described, environments.versions))
    print(sections[-1])
    _save(options.results / time.strftime("%Y%m%d-%H%M%S"), described, measured, sections)
    return int(any(row.ours not in row.figures.rounds for rows in measured.values() for row in rows))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--only", action="append", default=[], metavar="TEXT", help="cases with this in their name")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    parser.add_argument("--rounds", type=int, metavar="N", help="turns for each contender (default: 5, or 3 if quick)")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results", metavar="FOLDER")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}; there are {', '.join(SUITES)}")
    return options


def _save(folder: Path, described: dict[str, str], measured: dict[str, list[Row]], sections: list[str]) -> None:
    folder = folder.absolute()
    folder.mkdir(parents=True)
    results = {name: report.data(rows) for name, rows in measured.items()}
    document = {"machine": described, "versions": environments.versions, "suites": results}
    (folder / "results.json").write_text(json.dumps(document, indent=1))
    (folder / "results.md").write_text("\n".join(sections))
    if any(row.target is not None for rows in measured.values() for row in rows):
        try:
            _plot(folder)
        except Missing as reason:
            print(f"the plot is missing: {reason}", file=sys.stderr)
    print(f"saved in {folder}", file=sys.stderr)


def _plot(folder: Path) -> None:
    command = [environments.python("plot"), "-m", "benchmarks.harness.plot"]
    with Process([*command, folder / "results.json", folder / "plot.png"], {}) as process:
        if process.popen.wait():
            raise process.failure("drawing failed")


if __name__ == "__main__":
    sys.exit(main())

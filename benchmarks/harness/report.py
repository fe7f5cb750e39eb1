"""Rows as Markdown, and as plain data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from statistics import median
from typing import Any

from benchmarks.harness.environments import PROJECT, ROOT
from benchmarks.harness.rows import Figures, Row

_UNITS = {"s": (1e3, "ms"), "s/GB": (1e3, "ms/GB"), "s/Gi": (1e3 / 1024, "ms/Mi"), "B": (2**-20, "MiB")}
_PROJECT_PACKAGES = ("tensorops", "numpy", "llvmlite", "fastapi", "uvicorn", "uvloop", "msgpack", "httpx")


def suite(name: str, about: str, rows: Sequence[Row]) -> str:
    """The comparisons, then every contender's figures, then who was missing and why."""
    cases = _cases(rows)
    compared = _table(("Case", "tensorops", "Against", "Ratio (range)", "Target", "Verdict"), map(_comparison, rows))
    everyone = _table(("Case", "Medians", "Cannot do it"), map(_medians, cases))
    missing = [f"- **Missing:** {who} in {each.case}: {why}" for each in cases for who, why in each.missing.items()]
    return "\n\n".join(filter(None, [f"## {name}", about, compared, everyone, "\n".join(missing)])) + "\n"


def setting(machine: Mapping[str, str], versions: Mapping[str, list[str]]) -> str:
    packages = {f"Environment {name}": _chief_packages(name, listed) for name, listed in versions.items()}
    return f"## Setting\n\n{_table(('', ''), {**machine, **packages}.items())}\n"


def data(rows: Sequence[Row]) -> dict[str, Any]:
    fields = ("title", "ours", "other", "kind", "ratios", "target", "verdict")
    return {
        "rows": [{field: getattr(row, field) for field in fields} for row in rows],
        "figures": [asdict(figures) for figures in _cases(rows)],
    }


def _cases(rows: Sequence[Row]) -> list[Figures]:
    return list({id(row.figures): row.figures for row in rows}.values())


def _comparison(row: Row) -> tuple[str, ...]:
    ratios, beats = row.ratios, row.kind == "beats"
    words = "as many" if row.figures.unit == "files" else "as fast" if beats else "as much"
    ratio = f"{median(ratios):.2f}x {words}" if ratios else ""
    spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" if len(ratios) > 1 else ""
    target = "" if row.target is None else f"{'at least' if beats else 'at most'} {row.target:g}"
    against = f"{row.other} {_figure(row.figures, row.other)}" if row.other else "missing"
    verdict = row.verdict if row.verdict == "met" or not row.verdict else f"**{row.verdict}**"
    return row.title, _figure(row.figures, row.ours), against, ratio + spread, target, verdict


def _medians(figures: Figures) -> tuple[str, ...]:
    ranked = sorted(figures.rounds, key=lambda name: median(figures.rounds[name]))
    able = {name.partition("/")[0] for name in (*figures.rounds, *figures.missing)}
    unable = {name.partition("/")[0]: why for name, why in reversed(figures.unsupported.items())}
    return (
        figures.case,
        "; ".join(f"{name} {_figure(figures, name)}" for name in ranked),
        "; ".join(f"{name}: {why}" for name, why in unable.items() if name not in able),
    )


def _figure(figures: Figures, name: str) -> str:
    if name not in figures.rounds:
        return "missing"
    factor, unit = _UNITS.get(figures.unit, (1, figures.unit))
    value = median(figures.rounds[name]) * factor
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _chief_packages(environment: str, listed: list[str]) -> str:
    chief: Iterable[str] = _PROJECT_PACKAGES
    if environment != PROJECT:
        pins = (ROOT / "benchmarks/requirements" / f"{environment}.txt").read_text().splitlines()
        chief = [pin.partition("==")[0].partition("[")[0] for pin in pins]
    return ", ".join(pin for pin in listed if pin.partition("==")[0].lower().replace("_", "-") in chief)


def _table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *lines))

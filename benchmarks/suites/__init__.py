"""Every module here is a suite of the same name, with a docstring and `def measure(run: Run) -> Iterator[Row]`.

For each case that `run.wants`, a suite gathers `Figures`, most often with `Contest.race`, `Fleet.race` or
`interleave`, and yields the rows that `Figures.beats` and `Figures.within` make of them.
"""

"""Checking a job: `submission` all of it, with `each` expanded, and `checking` one item.

`plans` decides whether an item streams, and `labelling` holds it to its inputs' dimensions. `gathering` takes
the table out of an `each` that has one.
"""

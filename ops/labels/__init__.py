"""What labelled inputs say about a computation: which dimension each axis is, where it lies, and what is a time.

`propagation` follows the labels through the primitives, so no op knows of them. `axes` decides whether two axes line
up, and `times` has the units of times and durations.
"""

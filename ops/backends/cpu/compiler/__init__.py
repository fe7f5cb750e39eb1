"""Kernel source for Numba. Only the compiling subprocess imports this package.

Every kernel is a C function `kernel(frame, start, stop, scratch)` that uses nothing of Python's or
Numba's runtime: `frame` points to int64 arguments, and `start` and `stop` bound its share of the work.
"""

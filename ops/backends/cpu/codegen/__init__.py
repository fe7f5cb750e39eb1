"""Writing LLVM IR with explicit vectors.

Every kernel is a C function `kernel(frame, start, stop, scratch)` that uses nothing of Python's runtime: `frame` points
to int64 arguments, `start` and `stop` bound its share of the tasks, and `scratch` is its thread's working memory.
"""

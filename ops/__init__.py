"""Tensor ops in process, with no server: NumPy arrays in and out.

    >>> from tensorops import ops
    >>> ops.call("tflite.select", [True, False], [[1, 2], [3, 4]], 0)
    array([[1, 2],
           [0, 0]])
    >>> ops.evaluate("where(x > 0, x + y, 0)", x=[1.0, -2.0], y=[10.0, 20.0])
    array([11.,  0.])

Refusals are the classes of `tensorops.errors`. Limits and threads follow the `TENSOROPS_*` variables.
"""

from tensorops.ops.local import call, evaluate, load

__all__ = ["call", "evaluate", "load"]

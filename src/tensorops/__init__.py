"""Exact, fast tensor ops, in process (`tensorops.ops`) or over HTTP (`tensorops.client`).

Those two modules, `tensorops.array_api` and `tensorops.errors` are the public Python interface.
The rest may change.
"""

__version__ = "0.1.0"

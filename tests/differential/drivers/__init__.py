"""One module for each real runtime. They run in the runtimes' environment, and know nothing of tensorops.

Each has `run(name, inputs, attrs)`, which gives an array, or raises if the runtime refuses.
"""


class Unpredictable(Exception):
    """The runtime ran, and says that its result is undefined."""

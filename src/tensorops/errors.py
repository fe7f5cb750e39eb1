"""The errors that the Python interface raises: one class for each error code."""

from tensorops.schemas.errors import *  # noqa: F403

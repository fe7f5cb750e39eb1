"""The errors that `tensorops.ops` and `tensorops.client` raise: one class for each error code."""

from tensorops.schemas.errors import *  # noqa: F403

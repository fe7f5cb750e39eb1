"""The id that ties a reply to its line in the log."""

import os
import re
from itertools import count

_USABLE = re.compile(rb"[\w.:-]{1,128}")
_fresh = map((os.urandom(6).hex().encode() + b"-%x").__mod__, count(1))


def request_id(given: bytes | None) -> bytes:
    """The caller's own, if that is safe to repeat."""
    return given if given and _USABLE.fullmatch(given) else next(_fresh)

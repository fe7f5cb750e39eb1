"""Dividing something bounded among namespaces, so that one cannot take it all from the others."""

from collections import Counter

from tensorops.service.keys import Caller

_OPEN_TO_ALL = 0.75  # The rest is kept for those that have less than their share.


class Shares:
    def __init__(self, total: int) -> None:
        self.total, self.used = total, 0
        self._by_namespace = Counter[str]()

    def add(self, caller: Caller, amount: int) -> None:
        self.used += amount
        self._by_namespace[caller.namespace] += amount

    def has_room(self, caller: Caller, amount: int, held: int = 0) -> bool:
        """`held` is what the same request has already."""
        return has_room(caller, amount, self.total, self.used - held, self._by_namespace[caller.namespace] - held, held)


def has_room(caller: Caller, amount: int, total: int, used: int, own: int, held: int = 0) -> bool:
    """`own` is the caller's namespace's part of what is `used`. One that has nothing counts as below its share."""
    is_modest = not own or own + held + amount <= caller.fraction * total
    return used + held + amount <= (total if is_modest else _OPEN_TO_ALL * total)

"""The resident tensors in which lazy arrays keep large values. Each also has a time to live, in case of a crash."""

import atexit
import contextlib
import os
import weakref
from contextlib import AbstractContextManager

from tensorops.client.retries import Requester, path
from tensorops.client.sansio import Flow
from tensorops.schemas.errors import TensorOpsError


class Temporaries(Requester):
    _temporaries: dict[str, tuple[int, weakref.ref[object]]]
    """By name, the process that made it and what uses it."""

    def _adopt_temporary(self, name: str, user: object) -> None:
        if not self._temporaries and isinstance(self, AbstractContextManager):
            atexit.register(self.__exit__, None, None, None)
        self._temporaries[name] = os.getpid(), weakref.ref(user)

    def _drop_temporaries(self, *, even_in_use: bool = False) -> Flow[None]:
        for name, (process, user) in list(self._temporaries.items()):
            if process == os.getpid() and (even_in_use or user() is None):
                self._temporaries.pop(name, None)
                with contextlib.suppress(TensorOpsError):
                    yield from self._request("DELETE", path("tensors", name))
                if not self._temporaries and isinstance(self, AbstractContextManager):
                    atexit.unregister(self.__exit__)

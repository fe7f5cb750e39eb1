"""What a shape holds in place of a size that cannot be computed."""

from typing import NoReturn

from tensorops.array_api.refusals import catchable
from tensorops.schemas.errors import InvalidGraph


class FreeSize:
    """A size in a traced function, or behind an `AsyncClient`, that is known only when the graph runs.

    Any use of it is an error. `None` would pass for an open end in a slice, and would equal another `None`.
    """

    def refuse(self, *_: object, **__: object) -> NoReturn:
        refusal = InvalidGraph(
            "this size is not known until the graph runs; use -1 in reshape, an open or negative end in a slice, "
            "a function such as zeros_like or mean, or xp.sum(xp.ones_like(x)) for the count"
        )
        raise catchable(refusal, builtin=TypeError)

    def __repr__(self) -> str:
        return "?"

    __index__ = __bool__ = __hash__ = __array__ = __neg__ = __pos__ = __abs__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = refuse

"""A graph that calls stored programs is inlined once for their versions, and then keeps its plans as a program does."""

import threading
import weakref
from collections.abc import Hashable
from operator import attrgetter

from cachetools import LRUCache

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.graphs.declared import has_no_dtype
from tensorops.ops.graphs.graph import Call, Graph
from tensorops.ops.graphs.inlining import Inlined, inline
from tensorops.ops.graphs.program_ops import Callee, Finder, Reader, finder_of
from tensorops.schemas.errors import NotFound
from tensorops.schemas.limits import KIB, MIB, Limits

_CACHE_BYTES = 512 * MIB
_BYTES_PER_NODE = 4 * KIB


class _Entry:
    """It lets go of the graph with the first of the programs that goes, so that their weights are freed."""

    def __init__(self, inlined: Inlined, programs: list[Callee], key_bytes: int) -> None:
        self.inlined: Inlined | None = inlined
        self.nbytes = min(key_bytes + _BYTES_PER_NODE * (inlined.size + 64), _CACHE_BYTES)
        self._watches = [weakref.ref(program, self._forget) for program in programs]

    def _forget(self, program: object) -> None:
        self.inlined = None


_entries: LRUCache[Hashable, _Entry] = LRUCache(_CACHE_BYTES, attrgetter("nbytes"))
_lock = threading.Lock()


def with_programs(call: Call, read: Reader, limits: Limits, owner: Callee | None = None) -> Call:
    """The call with its programs inlined, and their refs read. The graph may be that of a stored `owner`."""
    return inlined(call, finder_of(read), limits, owner).call(call.inputs, read) if call.graph.programs else call


def inlined(call: Call, find: Finder, limits: Limits, owner: Callee | None) -> Inlined:
    reached = reached_from(call.graph, find)
    programs = [each for each in (owner, *reached.values()) if each and not isinstance(each, NotFound)]
    inputs = frozenset(
        (name, has_no_dtype(each)) for name, each in call.inputs.items() if not owner or has_no_dtype(each)
    )
    key = (call.graph.key, inputs, limits.max_nodes, limits.max_program_nodes, *(each.graph.key for each in programs))
    with _lock:
        entry = _entries.get(key)
    if entry and (found := entry.inlined):
        return found
    made = inline(call, reached, limits)
    with _lock:  # Of callers that race, all take the first's, and so share its plans.
        return _entries.setdefault(key, _Entry(made, programs, 4 * len(repr(key)))).inlined or made


def reached_from(graph: Graph, find: Finder) -> dict[str, Callee | NotFound]:
    """Inlining reports one that is missing, with the path to its node."""
    reached: dict[str, Callee | NotFound] = {}
    names = list(graph.programs)
    for name in names:
        if name not in reached:
            check_cancelled()
            try:
                reached[name] = program = find(name)
                names += program.graph.programs
            except NotFound as error:
                reached[name] = error
    return reached

"""Chooses which of a graph's values to keep, so that they are not computed again."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from tensorops.array_api.graph import Node, Service, Step
from tensorops.schemas.limits import KIB, MIB
from tensorops.schemas.tensors import UNKNOWN

MAX_IMPLICIT_BYTES = 16 * MIB
"""The most that one call downloads without being asked to."""

SMALL_BYTES = 256 * KIB
"""Up to here, a service's value is kept in this process, and sent along with each graph that needs it."""

_REPLAYS_WORTH_A_STORE = 8
_VIEWS = {"broadcast_to", "expand_dims", "flip", "getitem", "matrix_transpose", "moveaxis", "permute_dims"}
_VIEWS |= {"reshape", "squeeze"}


def fits(node: Node, most_bytes: int) -> bool:
    return UNKNOWN not in node.form.shape and node.form.nbytes <= most_bytes


def steps_of(graph: Iterable[Node]) -> set[Step]:
    return {node.source for node in graph if type(node.source) is Step}


def needed_later(graph: Sequence[Node], is_kept: Callable[[Node], bool]) -> list[Node]:
    """The nodes that an array, or a step outside the graph, needs. One that is not kept needs its operands instead."""
    inner = Counter([node for step in steps_of(graph) for node in step.nodes])
    needed = {node for node in graph if node.users > inner[node]}
    for node in reversed(graph):
        if node in needed and type(node.source) is Step and not is_kept(node):
            needed.remove(node)
            needed.update(node.source.nodes)
    return [node for node in graph if node in needed]


def is_keepable(node: Node) -> bool:
    """A large view costs nothing to make again, and much to keep."""
    return type(node.source) is Step and (node.source.op not in _VIEWS or fits(node, SMALL_BYTES))


def replayed(graph: Sequence[Node], service: Service | None) -> set[Node]:
    """The nodes whose steps have run so often that keeping them is the cheaper way, even if they are large."""
    replays: dict[Node, int] = {}
    for node in graph:
        if type(step := node.source) is Step:
            before = max([replays.get(each, 0) for each in step.nodes], default=0)
            replays[node] = before + step.runs * (step.op not in _VIEWS)
    least = _REPLAYS_WORTH_A_STORE if service else 1
    return {node for node, count in replays.items() if count >= least and is_keepable(node)}


def worth_keeping(graph: Sequence[Node], service: Service | None) -> list[Node]:
    """A large value is not kept at first, since fused with its users it may never take any memory."""
    small = SMALL_BYTES if service else MAX_IMPLICIT_BYTES
    costly = replayed(graph, service) if any(step.runs for step in steps_of(graph)) else set()

    def is_kept(node: Node) -> bool:
        is_small = fits(node, small) or (service is None and UNKNOWN in node.form.shape)
        return node in costly or (is_small and is_keepable(node))

    return [node for node in needed_later(graph, is_kept) if type(node.source) is Step]

"""`store_array`, which takes no value away from an array that needs it."""

import contextlib
from collections.abc import Mapping
from typing import Any, cast

from tensorops.array_api.graph import LOCK, Flow, Node, Resident, Service, Step, node_of, service_of, walk
from tensorops.array_api.keeping import is_keepable, needed_later, replayed
from tensorops.array_api.residents import form_of, leaves_of, note_store, readers_of
from tensorops.array_api.running import NO_ROOM, call, in_parts, keep
from tensorops.schemas.errors import NotFound
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import has_shape


def store(
    service: Service, name: str, array: Any, ttl: float | None, headers: Mapping[str, str]
) -> Flow[dict[str, Any]]:
    """Compute an array into a resident tensor, which it then stands for. Returns the tensor's description."""
    node = node_of(array)
    service_of([node], service)
    return (yield from in_parts([node], service, lambda: _replace(service, name, node, ttl, headers)))


def _replace(
    service: Service, name: str, node: Node, ttl: float | None, headers: Mapping[str, str]
) -> Flow[dict[str, Any]]:
    # The reply to the store is recorded, within the quota, so what is to be kept takes calls of its own.
    with contextlib.suppress(*NO_ROOM):
        yield from keep(_by_products(service, name, node), service)
    old = (yield from _copy_of(service, name)) if _is_needed(service, name, node) else None
    if old:
        _hand_over(service, name, *old)
    _, stored = yield from call([], {node: {"store": name, "ttl": ttl}}, service, headers)
    description: dict[str, Any] = stored[node] | {"name": name}
    with LOCK:
        readers = note_store(service._address, name, description["version"])
        if old:
            _hand_over(service, name, *old)  # To the handles, which would have gone on following a refused store.
        if node.service and node.source is not None:
            node.settle(Resident(name, description["version"], readers), description["shape"])
            readers.leaves.add(node)
    return description


def _by_products(service: Service, name: str, node: Node) -> list[Node]:
    """What other arrays need of the node's graph, if that would otherwise be replayed or hold the name's old value."""
    with LOCK:
        graph = walk([node])
        is_kept = is_keepable if _is_needed(service, name, node) else replayed(graph, service).__contains__
        needed = needed_later(graph, lambda each: each is node or is_kept(each))
        wanted = [each for each in needed if type(each.source) is Step and is_kept(each)]
        return [each for each in wanted if each is not node or not node.service]


def _is_needed(service: Service, name: str, node: Node) -> bool:
    """Whether an array other than the one to be stored needs the name's present value."""
    with LOCK:
        readers, graph = readers_of(name), walk([node])
        released = {node, *set(graph).difference(needed_later(graph, lambda each: each is node))}
        present = (None, readers.versions.get(service._address))
        leaves = [leaf for leaf, source in leaves_of(name) if leaf not in released and source.version in present]
        handles = [handle for handle in readers.handles if not handle.old]
        return any(_is_at(service, each) for each in (*leaves, *handles))


def _is_at(service: Service, reader: Any) -> bool:
    return bool(reader.service._address == service._address)


def _copy_of(service: Service, name: str) -> Flow[tuple[Node, int | None] | None]:
    """A node with the name's present value, which outlasts a write, and its version."""
    try:
        entry = yield from service._describe(name)
    except NotFound:
        return None
    readers = readers_of(name)
    readers.versions[service._address] = entry["version"]
    leaf = Node(form_of(entry), source := Resident(name, None, readers), service=service)
    try:
        yield from keep([leaf], service)
    except NO_ROOM as error:
        raise type(error)(
            f"{quote(name)} was not overwritten, since other arrays need its value and a copy cannot be kept: "
            f"{error.detail}. Or first delete those arrays, such as the one from client.array"
        ) from None
    return leaf, source.version


def _hand_over(service: Service, name: str, copy: Node, version: int | None) -> None:
    """The leaves that stand for this version of the name take their value from its copy."""
    with LOCK:
        for leaf, source in leaves_of(name):
            is_alike = copy.form.dtype is leaf.form.dtype and has_shape(copy.form, leaf.form.shape)
            if is_alike and source.version in (None, version) and _is_at(service, leaf):
                leaf.settle(cast(Resident, copy.source) or copy.form.values, copy.form.shape)

"""Runs a graph, in process or on a service, and keeps what will be needed again."""

import contextlib
import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, cast

from tensorops.array_api.graph import (
    LOCK,
    Flow,
    Node,
    Resident,
    Result,
    Service,
    Step,
    apply,
    node_of,
    service_of,
    walk,
)
from tensorops.array_api.keeping import (
    MAX_IMPLICIT_BYTES,
    SMALL_BYTES,
    fits,
    is_keepable,
    needed_later,
    steps_of,
    worth_keeping,
)
from tensorops.array_api.refusals import catchable
from tensorops.array_api.residents import NO_VERSION, latest_seen
from tensorops.array_api.writing import passing_on, tensor_of, write
from tensorops.ops import local
from tensorops.schemas.dtypes import Array as Values
from tensorops.schemas.errors import (
    Forbidden,
    InvalidGraph,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    StorageFull,
    TensorOpsError,
    VersionMismatch,
)
from tensorops.schemas.limits import MIB, Limits
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import UNKNOWN, Shape

NO_ROOM = (Forbidden, StorageFull, LimitExceeded)

_MOST_STEPS, _FEWEST_STEPS = Limits().max_nodes, 8
_TEMPORARY_TTL = 24 * 3600
_PINNED_ATTEMPTS = 2
_DEEP, _VERY_DEEP, _BACKLOG_BYTES = 32, 256, 64 * MIB


def compute(*arrays: Any, client: Service | None = None) -> tuple[Values, ...]:
    """The values of several arrays, in one call, as a tuple of new NumPy arrays.

    It runs on `client`'s service, or on that of the arrays' resident tensors, or else in process.
    """
    if client is not None and not hasattr(client, "_address"):
        raise TypeError(f"client must be a tensorops.client.Client, not a {type(client).__name__}")
    nodes = [node_of(array) for array in arrays]
    service = service_of(nodes, client)
    return _block_on(fetch(nodes, service), service)


def can_block(node: Node) -> bool:
    return not node.is_traced and not isinstance(node.service, AbstractAsyncContextManager)


def shape_of(node: Node) -> Shape:
    """With every size, computed if it has to be. The values stay where they are."""
    if UNKNOWN in node.form.shape:
        (shape,) = compute(apply("onnx.Shape", node))
        with LOCK:
            node.form = node.form._replace(shape=tuple(shape.tolist()))
    return node.form.shape


def cut_if_deep(node: Node) -> None:
    """Compute an array that a loop keeps extending, so that its graph does not hold every iteration's operands."""
    if node.depth < _DEEP or not can_block(node) or not is_keepable(node):
        return
    if node.depth >= _VERY_DEEP or node.depth * node.form.nbytes >= _BACKLOG_BYTES:
        node.depth = 0
        with contextlib.suppress(TensorOpsError):  # It is raised again when the values are asked for.
            _block_on(in_parts([node], node.service, partial(keep, [node], node.service)), node.service)


def _block_on(flow: Flow[Result], service: Service | None) -> Result:
    if isinstance(service, AbstractAsyncContextManager):
        raise InvalidRequest("an AsyncClient cannot block for a result; use `await client.compute(...)`")
    if service is not None:
        return cast(Result, cast(Any, service)._run(flow))
    try:
        while True:  # In process, it yields nothing.
            next(flow)
    except StopIteration as end:
        return cast(Result, end.value)


def fetch(arrays: Sequence[Any], service: Service | None) -> Flow[tuple[Values, ...]]:
    """A new NumPy array for each."""
    nodes = [node_of(array) for array in arrays]
    service_of(nodes, service)
    computed = yield from in_parts(nodes, service, partial(_fetch_and_keep, nodes, service))
    found = {node: node.form.values for node in nodes if node not in computed} | computed
    return tuple(computed.pop(node) if node in computed else found[node].copy() for node in nodes)


def in_parts(results: Sequence[Node], service: Service | None, last_call: Callable[[], Flow[Result]]) -> Flow[Result]:
    """Make a call for the results. If their graph is too long for one, its beginning is first computed and kept."""
    if traced := next((node for node in results if node.is_traced), None):
        raise _no_value(traced)
    most = _MOST_STEPS
    while True:
        try:
            yield from _shorten(results, service, most)
            outcome = yield from last_call()
            break
        except LimitExceeded:  # The limit on nodes may be lower than the default.
            with LOCK:
                most = min(most, len(steps_of(walk(results)))) // 2
            if most < _FEWEST_STEPS:
                raise
    if service:
        yield from service._drop_temporaries()
    return outcome


def _shorten(results: Sequence[Node], service: Service | None, most: int) -> Flow[None]:
    with LOCK:
        pending = [node for node in walk(results) if type(node.source) is Step]
        if len(pending) <= most:
            return
        # In the order of the program, few values are alive at any one cut.
        pending.sort(key=lambda node: -cast(Step, node.source).serial)
    while len(pending) > most // 2:
        with LOCK:
            part = [pending.pop() for _ in range(most // 2)]
            crossing = [*needed_later(part, is_keepable), *set(part).intersection(results)]
            del part
        yield from keep([node for node in crossing if type(node.source) is Step], service)


def _fetch_and_keep(nodes: Sequence[Node], service: Service | None) -> Flow[dict[Node, Any]]:
    """The values of those nodes that have none here."""
    with LOCK:
        results = [node for node in nodes if node.source is not None]
        kept = worth_keeping(walk(results), service)
    if set(kept).difference(results) or not all(fits(node, SMALL_BYTES) for node in kept):
        with contextlib.suppress(*NO_ROOM):
            return (yield from keep(kept, service, results))
        kept = [node for node in kept if node in results and fits(node, MAX_IMPLICIT_BYTES)]
    return (yield from _call_and_keep(results, kept, [], service))


def keep(nodes: Sequence[Node], service: Service | None, results: Sequence[Node] = ()) -> Flow[dict[Node, Any]]:
    """Compute nodes for good, and fetch any results. A service keeps the large ones, if the key and the quota allow."""
    nodes = list(dict.fromkeys(nodes))
    if service is None:
        return (yield from _call_and_keep(results, nodes, [], service))
    large = [node for node in nodes if node.service and not fits(node, SMALL_BYTES)]
    if large and _may_download(small := [node for node in nodes if node not in large]):
        with contextlib.suppress(Forbidden, StorageFull):
            return (yield from _call_and_keep(results, small, large, service))
    if not _may_download(nodes):
        raise LimitExceeded(
            f"values of over {MAX_IMPLICIT_BYTES // MIB} MiB have to be kept between two calls, and the service does "
            "not store them; use a key that may write and a larger quota, or go on from xp.asarray(np.asarray(x))"
        )
    return (yield from _call_and_keep(results, nodes, [], service))


def _may_download(nodes: Sequence[Node]) -> bool:
    is_known = not any(UNKNOWN in node.form.shape for node in nodes)
    return is_known and sum(node.form.nbytes for node in nodes) <= MAX_IMPLICIT_BYTES


def _call_and_keep(
    results: Sequence[Node], here: Sequence[Node], there: Sequence[Node], service: Service | None
) -> Flow[dict[Node, Any]]:
    if not (results or here or there):
        return {}
    stores = {node: {"store": f"lazy-{secrets.token_hex(16)}", "ttl": _TEMPORARY_TTL} for node in there}
    values, stored = yield from call([*results, *here], stores, service)
    for node in here:
        node.settle(values[node].copy(), values[node].shape)
    for node, description in stored.items():
        node.settle(source := Resident(description["ref"], description["version"]), description["shape"])
        cast(Service, service)._adopt_temporary(source.name, source)
    return {node: values[node] for node in results}


def call(
    results: Sequence[Node],
    stores: Mapping[Node, Mapping[str, Any]],
    service: Service | None,
    headers: Mapping[str, str] | None = None,
) -> Flow[tuple[dict[Node, Any], dict[Node, Any]]]:
    """One call: the values of some nodes, and the descriptions of those that it stores.

    A reply does not say which versions were read, so the request states the latest that were seen, and is sent again
    if they have changed. Against a busy writer it finally states none.
    """
    unread: set[Resident] = set()
    for attempts_left in reversed(range(_PINNED_ATTEMPTS + 1)):
        with LOCK:
            graph = walk([*results, *stores])
            leaves = {node: node.source for node in graph if isinstance(node.source, Resident)}
            unread.update(source for source in leaves.values() if source.version is None)
            versions = {leaf: source.version for leaf, source in leaves.items() if source not in unread}
            versions |= {leaf: latest_seen(leaf) for leaf in leaves if attempts_left and leaf not in versions}
            request, names = _request(graph, results, stores, versions)
        try:
            by_name = (yield from service._run_graph(request, headers or {})) if service else _run_here(request)
            break
        except (VersionMismatch, NotFound):
            if not service or not (yield from _is_outdated(service, leaves, versions, unread)) or not attempts_left:
                raise
    for leaf, source in leaves.items():
        source.version = versions.get(leaf) or NO_VERSION
    for step in steps_of(graph):
        step.runs += 1
    values = {node: by_name[names[node]] for node in results}
    return values, {node: by_name[f"%s{place}"] for place, node in enumerate(stores)}


def _run_here(request: Mapping[str, Any]) -> dict[str, Any]:
    return local.run_nodes(request["nodes"], request["inputs"], request["outputs"])


def _request(
    graph: Sequence[Node],
    results: Sequence[Node],
    stores: Mapping[Node, Mapping[str, Any]],
    versions: Mapping[Node, int | None],
) -> tuple[dict[str, Any], dict[Node, str]]:
    inputs: dict[str, Any] = {}
    input_names: dict[Hashable, str] = {}

    def add_input(leaf: Node) -> str:
        version = versions.get(leaf)
        is_shared = isinstance(leaf.source, Resident) and leaf not in results
        key = (cast(Resident, leaf.source).name, version, leaf.form[:2]) if is_shared else leaf
        inputs[name := input_names.setdefault(key, f"x{len(input_names)}")] = tensor_of(leaf, version)
        return name

    nodes, names = write(graph, add_input)
    outputs: list[Any] = list(dict.fromkeys(names[node] for node in results))
    for place, (node, spec) in enumerate(stores.items()):
        nodes.append(passing_on(f"%s{place}", names[node]))
        outputs.append({"name": f"%s{place}", **spec})
    return {"nodes": nodes, "inputs": inputs, "outputs": outputs}, names


def _is_outdated(
    service: Service, leaves: Mapping[Node, Resident], versions: Mapping[Node, int | None], unread: set[Resident]
) -> Flow[bool]:
    """Whether a request stated an old version for a leaf that may take any. For another leaf, that is an error."""
    latest = {}
    for name in {source.name for source in leaves.values()}:
        with contextlib.suppress(NotFound):
            latest[name] = (yield from service._describe(name))["version"]
    outdated = [leaf for leaf, version in versions.items() if version != latest.get(leaves[leaf].name)]
    for leaf in outdated:
        if leaf.source is not (source := leaves[leaf]):  # Another call has kept its value meanwhile.
            continue
        if source.readers is None:
            raise NotFound(
                "this array was kept in a temporary tensor, which lasts for a day and until the client that made it is "
                "closed; build it again, and keep it with store_array"
            ) from None
        if source.name not in latest:
            return False
        if source not in unread:
            raise VersionMismatch(
                f"this array stands on a value of {quote(source.name)} that has since been overwritten; build it again "
                f"from client.array({source.name!r}), or keep it before the write with store_array or np.asarray"
            ) from None
        source.readers.versions[service._address] = latest[source.name]
    return bool(outdated)


def _no_value(node: Node) -> TensorOpsError:
    source = next(each.source for each in walk([node]) if each.is_traced and type(each.source) is not Step)
    kind = "the resident tensor" if isinstance(source, Resident) else "the program's input"
    refusal = InvalidGraph(
        f"this array depends on {kind} {quote(cast(Resident, source).name)}, which is read at each call, so it has no "
        "value while the function is traced; use xp.where(condition, a, b) in place of if, and keep it an array in "
        "place of bool(), float(), len() or np.asarray()"
    )
    return catchable(refusal, builtin=TypeError)

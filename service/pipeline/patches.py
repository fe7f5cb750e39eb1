"""A PATCH, of one tensor or of several, from its body to its commit."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tensorops.ops.graphs.calls import Reader
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.inputs import ResidentRef
from tensorops.schemas.limits import MIB
from tensorops.schemas.messages import about, clip, quote, validate
from tensorops.service.admission import SMALL_BYTES
from tensorops.service.http import formats
from tensorops.service.http.reply import Reply
from tensorops.service.pipeline import decoding, writing
from tensorops.service.pipeline.context import Context
from tensorops.service.pipeline.idempotency import idempotency_key
from tensorops.service.residents.patching import Patching
from tensorops.service.residents.refs import with_inputs
from tensorops.service.store.replies import Answer
from tensorops.service.store.tensors.edits import Edit
from tensorops.service.store.tensors.residents import Resident, required
from tensorops.service.store.tensors.snapshots import SnapshotResult
from tensorops.service.store.tensors.transactions import Transaction, takes_as_patch

_QUICK_BYTES = 16 * MIB


async def patch(context: Context, name: str | None) -> Reply:
    """Without a name, the body is a map from names to patches."""
    context.op = "patch"
    context.caller.require_write()
    tensors, limits, codec = context.tensors, context.settings, formats.reply_codec(context)
    body = await decoding.receive(context)
    key = await idempotency_key(context, body.data)
    if earlier := await writing.earlier_reply(context, key):
        return earlier

    def pointing(target: str) -> AbstractContextManager[Any]:
        return nullcontext() if name else about(quote(target), clip(target))

    def read_all(documents: Any, read: Reader) -> dict[str, Patching]:
        if type(documents) is not dict or not documents:
            raise InvalidRequest('expected a map from names to patches, such as {"table": {"append": [[1, 2]]}}')
        limits.enforce("max_nodes", len(documents), "the body changes {} tensors")
        found = {}
        for target, document in documents.items():
            with pointing(target):
                found[validate(ResidentRef, {"ref": target}).ref] = Patching.of(document, read)
        return found

    def fitted(
        patchings: Mapping[str, Patching], describe: Callable[[str], Resident | None]
    ) -> list[tuple[Resident, Edit]]:
        edits = []
        for target, patching in patchings.items():
            current = required(target, describe(target))
            with pointing(target):
                edits.append((current, patching.edit_of(current.tensor, limits)))
        return edits

    def parse(document: Any) -> tuple[SnapshotResult[dict[str, Patching]], list[tuple[Resident, Edit]]]:
        documents = {name: document} if name else document
        parsed = with_inputs(tensors, limits, lambda read: read_all(documents, read))
        return parsed, fitted(parsed.value, tensors.describe_all(documents).get)

    parsed, ahead = await decoding.decode(context, body, parse)
    patched = sum(edit.values.nbytes for current, edit in ahead if takes_as_patch(current, edit))
    rewritten = sum(current.tensor.nbytes for current, edit in ahead if not takes_as_patch(current, edit))
    if patched > SMALL_BYTES:
        context.reserve(2 * patched)

    def apply(transaction: Transaction) -> Answer:
        now = {target: transaction.describe(target) for target in parsed.value}
        if not parsed.is_current(transaction.describe):
            edits = fitted(parsed.remade(transaction.find), now.get)
        elif all((each := now[before.name]) and each.tensor[:3] == before.tensor[:3] for before, _ in ahead):
            edits = [(required(before.name, now[before.name]), edit) for before, edit in ahead]
        else:
            edits = fitted(parsed.value, now.get)
        changed = [transaction.edit(current, edit) for current, edit in edits]
        entries = [each.entry() for each in changed]
        headers = {"content-type": codec.media_type} | ({"etag": changed[0].etag} if name else {})
        return Answer(200, headers, codec.encode(entries[0] if name else {"tensors": entries}))

    is_slow = patched + rewritten > _QUICK_BYTES
    return await writing.write(context, frozenset(parsed.value), apply, key, reads=parsed.seen, is_slow=is_slow)

"""Changes to the resident tensor `t`, committed as one group."""

from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.tensors import Tensor
from tensorops.service.residents.patching import Patching
from tensorops.service.store.replies import Answer
from tensorops.service.store.tensors.changes import Change, commit


def change(act):
    return Change(frozenset(["t"]), lambda transaction: act(transaction) and Answer(200, {}, b""))


def putting(array):
    return change(lambda transaction: transaction.put("t", Tensor.of(array.copy()), None))


def patching(**document):
    def act(transaction):
        current, parsed = transaction.describe("t"), Patching.of(document, lambda given: read_input(given, TRUSTED))
        return transaction.edit(current, parsed.edit_of(current.tensor, TRUSTED))

    return change(act)


def apply(tensors, *changes):
    for outcome in commit(tensors, changes):
        if isinstance(outcome, Exception):
            raise outcome

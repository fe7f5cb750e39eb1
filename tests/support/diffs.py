"""A diff in this process, and the small models that differential/small_models.py wrote."""

from functools import cache, partial
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from support.engines import engine_with
from tensorops.ops import importers
from tensorops.ops.diffing.diff import Diff
from tensorops.ops.programs import Program
from tensorops.schemas.diffing import DiffRequest
from tensorops.schemas.inputs import read_input
from tensorops.schemas.replies import DiffReply

MODELS = Path(__file__).parent.parent / "cases" / "models"
_REPLY = TypeAdapter(DiffReply)
engine = cache(engine_with)


def arrays_in(name):
    with np.load(MODELS / name) as file:
        return dict(file)


def definition_at(path):
    return importers.definition_at(path, engine().limits)


def diff_of(model, inputs, against=None, **fields):
    """Each model is a path or a definition."""
    limits = engine().limits
    programs = [
        each and Program(definition_at(each) if isinstance(each, Path) else each, limits) for each in (model, against)
    ]
    request = DiffRequest(inputs=inputs, against=against and "other", **fields)
    diff = Diff(engine(), request, *programs, partial(read_input, limits=limits))
    for sample in diff.samples():
        diff.add(sample)
    _REPLY.validate_python(reply := diff.reply())
    return reply

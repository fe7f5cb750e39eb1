"""A TOSA flatbuffer as a program's definition."""

from typing import Any

from tensorops.ops.importers import refusals
from tensorops.ops.importers.flatbuffer import File
from tensorops.ops.importers.outputs import distinct_outputs
from tensorops.ops.importers.tosa.flattening import Flattener
from tensorops.ops.importers.tosa.support import missing_for
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import Limits
from tensorops.schemas.program_files import TOSA, media_type_of


def definition_of(model: Buffer, limits: Limits) -> dict[str, Any]:
    """It has a node for each operator, in the file's order, with the name of the operator's result."""
    with refusals.reading_flatbuffer("TOSA"):
        if media_type_of(model) != TOSA:
            raise ValueError("no identifier")
        refusals.require_nothing_missing(missing_for(file := File(model)))
        flat = Flattener(file, limits)
    sources, copies = distinct_outputs((each.name for each in flat.main.outputs), flat.main.declared)
    inputs = {each.name: {"dtype": each.dtype.value, "shape": list(each.shape)} for each in flat.main.inputs}
    return {"inputs": inputs, "nodes": flat.nodes + copies, "outputs": list(sources)}

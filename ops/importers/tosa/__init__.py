"""A TOSA flatbuffer as a program's definition."""

from typing import Any

from tensorops.ops.importers import refusals
from tensorops.ops.importers.declarations import Declaration, require_as_declared
from tensorops.ops.importers.flatbuffer import File, Table
from tensorops.ops.importers.outputs import distinct_outputs
from tensorops.ops.importers.tosa import contents, schema
from tensorops.ops.importers.tosa.nodes import Translator
from tensorops.ops.importers.tosa.support import missing_for
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import InvalidGraph
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import listing, quote
from tensorops.schemas.program_files import TOSA, media_type_of


def definition_of(model: Buffer, limits: Limits) -> dict[str, Any]:
    """It has a node for each operator, in the file's order, with the name of the operator's result."""
    with refusals.reading_flatbuffer("TOSA"):
        if media_type_of(model) != TOSA:
            raise ValueError("no identifier")
        refusals.require_nothing_missing(missing_for(file := File(model)))
        block = _main_block(file)
        limits.enforce_program_nodes(block.count(schema.Block.OPERATORS))
        declared: dict[str, contents.Declared] = {}
        for each in contents.declarations_of(file, block):
            if declared.setdefault(each.name, each) is not each:
                raise InvalidGraph(f"the model declares {quote(each.name)} twice")
            limits.enforce_program_nodes(len(declared) // 2)  # Inputs are declared too.
        definition = Translator(file, block, declared).definition()
    limits.enforce_program_nodes(len(definition["outputs"]) // 2)
    sources, copies = distinct_outputs(definition["outputs"], declared)
    definition |= {"nodes": definition["nodes"] + copies, "outputs": list(sources)}
    declared |= {name: declared[source] for name, source in sources.items()}
    stated = {name: Declaration(each.dtype, each.shape) for name, each in declared.items()}
    require_as_declared(definition, stated, limits)
    return definition


def _main_block(file: File) -> Table:
    """The first of the region named main, or of the only one. Only control flow would reach another."""
    first: dict[str, Table] = {}
    for region, block in contents.blocks_of(file):
        first.setdefault(region, block)
    if not first:
        raise InvalidGraph("the model has no graph")
    if len(first) > 1 and "main" not in first:
        raise InvalidGraph(f"the model has the graphs {listing(map(quote, first))}; name the one that is to run main")
    return first.get("main") or next(iter(first.values()))

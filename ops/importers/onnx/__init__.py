"""An ONNX model as a program definition, so that it is stored, checked and run like any other."""

from collections.abc import Callable, Mapping
from typing import Any

from tensorops.ops.importers.onnx import ml
from tensorops.ops.importers.onnx.arrays import Allowance, densify_initializers
from tensorops.ops.importers.onnx.declarations import require_as_declared
from tensorops.ops.importers.onnx.integer_products import with_integer_products
from tensorops.ops.importers.onnx.loops import LoopFlattener
from tensorops.ops.importers.onnx.parsing import parse
from tensorops.ops.importers.onnx.support import missing_for
from tensorops.ops.importers.refusals import require_nothing_missing
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import Limits
from tensorops.schemas.onnx_files import OWN_FILE


def definition_of(
    content: Buffer, files: Mapping[str, Buffer], limits: Limits, reserve: Callable[[int], None] = lambda nbytes: None
) -> dict[str, Any]:
    """`files` has the external data, under the names that the model gives it.

    Weights are slices of `content`: views of a memoryview, wherever they lie, or aligned copies out of bytes.
    """
    model, allowance = parse(content, limits, reserve), Allowance(limits)
    files = {**{name: memoryview(file) for name, file in files.items()}, OWN_FILE: content}
    densify_initializers(model.graph, allowance)
    labels, needing_text = ml.index_labels(model.graph)
    ml.make_tensors(model, allowance)
    ml.free_output_sizes(model.graph)
    require_nothing_missing(missing_for(model, files) | needing_text)
    definition = with_integer_products(LoopFlattener(model, files, limits).definition())
    require_as_declared(definition, model.graph, limits)
    return definition | ({"labels": labels} if labels else {})

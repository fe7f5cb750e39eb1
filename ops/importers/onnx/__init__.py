"""An ONNX model as a program definition, so that it is stored, checked and run like any other."""

from collections.abc import Mapping
from typing import Any

from tensorops.ops.importers.onnx.flattening import Flattener
from tensorops.ops.importers.onnx.support import missing_for
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import InvalidGraph
from tensorops.schemas.limits import Limits
from tensorops.schemas.onnx_files import parse

_MOST_LISTED = 500


def definition_of(content: Buffer, files: Mapping[str, Buffer], limits: Limits) -> dict[str, Any]:
    """`files` has the external data, under the names that the model gives it."""
    model = parse(content)
    if missing := sorted(missing_for(model, files)):
        more = f"; and {len(missing) - _MOST_LISTED:,} more" if len(missing) > _MOST_LISTED else ""
        raise InvalidGraph(
            f"the model needs what is missing or not supported: {'; '.join(missing[:_MOST_LISTED])}{more}"
        )
    return Flattener(model, files, limits).definition()

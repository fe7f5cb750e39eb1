"""Inputs and dumps as files: which of a program's tensors each array is."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from tensorops.ops.graphs.aliases import Aliases
from tensorops.ops.programs import Program
from tensorops.schemas.codecs import Buffer, tensor_files
from tensorops.schemas.errors import ArityMismatch, InvalidRequest
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import listing, quote


class Filed(NamedTuple):
    """A tensor from a file."""

    name: str
    tensor: Any
    is_named: bool
    """If not, the name is the file's own or NumPy's default, and counts only if the program has it."""


def filed_in(filename: str, content: Buffer, limits: Limits) -> list[Filed]:
    form = tensor_files.require_format(content, tensor_files.PLAIN_FORMATS)
    limits.enforce_program_nodes(len(names := form.names(content)) // 2)
    return [
        Filed(name or PurePath(filename).stem, array, not re.fullmatch(r"|arr_\d+", name))
        for name, array in form.decode(content, limits, names).items()
    ]


def as_fields(program: Program, inputs: Sequence[Filed], observed: Sequence[Filed]) -> dict[str, Any]:
    """A request's `inputs` and `observed`. Tensors without a known name are the inputs, or the outputs, in order."""
    fields = {
        "inputs": as_inputs(program, inputs),
        "observed": _named(observed, program.tensor_names, program.output_names, program.aliases, "outputs"),
    }
    return {field: tensors for field, tensors in fields.items() if tensors}


def as_inputs(program: Program, filed: Sequence[Filed]) -> dict[str, Any]:
    loose = [filed[0]._replace(is_named=False)] if len(filed) == 1 else filed
    return _named(loose, program.input_names, program.required, program.input_aliases, "inputs")


def _named(
    filed: Sequence[Filed], known: Sequence[str], slots: Sequence[str], aliases: Aliases, noun: str
) -> dict[str, Any]:
    named: dict[str, Any] = {}
    others, names = [], set(known)
    for name, tensor, is_named in filed:
        if name in named:
            raise InvalidRequest(f"the files give {quote(name)} twice")
        if is_named or name in names:
            named[name] = tensor
        else:
            others.append((name, tensor))
    taken = aliases.resolve_keys(named)
    free = [aliases.unambiguous(name) for name in slots if name not in taken]
    if len(others) > len(free):
        raise ArityMismatch(
            f"{listing(quote(name) for name, _ in others)} cannot be placed: the model has no such names, and its "
            f"{noun} are {listing(map(quote, slots)) or 'none'}; save the tensors in one .npz file, under their names"
        )
    return named | {name: tensor for name, (_, tensor) in zip(free, others, strict=False)}

"""`tensorops diff`, which works in this process."""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tensorops.ops import importers
from tensorops.ops.diffing import files
from tensorops.ops.diffing.diff import Diff
from tensorops.ops.engine import Engine
from tensorops.ops.programs import Program
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.diffing import DiffRequest
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import TRUSTED, Limits
from tensorops.schemas.messages import about, validate
from tensorops.schemas.program_files import TFLITE, read
from tensorops.service.cli.comparing import tolerance_of
from tensorops.service.cli.display import print_json, print_seed, print_table, printable

_LONGEST_NAME = 40


def diff(options: argparse.Namespace) -> int:
    if bool(options.other) == bool(options.observed):
        raise InvalidRequest("give either a second model, before --input, or a dump with --observed")
    engine = Engine(EngineSettings())
    paths = (options.model, options.other)
    program, against = (
        path and _program(path, key, engine.limits) for path, key in zip(paths, _signatures(options), strict=True)
    )
    fields = files.as_fields(program, _filed(options.input), _filed(options.observed))
    spec = {"against": against and "other", "tolerance": tolerance_of(options), "seed": options.seed}
    request = validate(DiffRequest, {**fields, **spec})
    compared = Diff(engine, request, program, against, partial(read_input, limits=engine.limits))
    compared.prepare()
    reply = compared.run()
    if options.json:
        print_json(reply)
    else:
        _print_layers([layer for layer in reply["layers"] if options.all or layer["matched"] is not None])
        print("", *map(printable, _verdict(reply)), sep="\n")
        print_seed(reply.get("seed"))
    return int(not reply["agree"])


def _signatures(options: argparse.Namespace) -> tuple[str | None, str | None]:
    """Each model's. A model in another format is spared `--signature` if the other one takes it."""
    own, other = options.signature, options.other_signature
    if other is not None and not options.other:
        raise InvalidRequest("--other-signature goes only with a second model")
    if own is None or other is not None or not options.other or read(options.other).media_type != TFLITE:
        return own, other
    return own if read(options.model).media_type == TFLITE else None, own


def _program(path: Path, signature: str | None, limits: Limits) -> Program:
    with about(printable(path)):
        return Program(importers.definition_at(path, limits, signature), limits)


def _filed(arguments: Sequence[str]) -> list[files.Filed]:
    found = []
    for argument in arguments:
        name, _, path = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
        with about(printable(path)):
            filed = files.filed_in(path, Path(path).read_bytes(), TRUSTED)
        found += [each._replace(name=name, is_named=True) for each in filed] if name else filed
    return found


def _print_layers(layers: Sequence[Mapping[str, Any]]) -> None:
    def row(layer: Mapping[str, Any]) -> list[object]:
        gap = f"{layer['max_abs']:.3g}" if isinstance(layer["max_abs"], float) else layer["max_abs"]
        figures = ["-" if each is None else each for each in (layer["count"], layer["own_count"], gap)]
        return [
            layer["node"],
            layer["op"],
            _short(layer["tensor"]),
            _short(layer["matched"] or "-"),
            layer["size"],
            *figures,
        ]

    print_table(["NODE", "OP", "TENSOR", "MATCHED", "SIZE", "DIFFER", "OWN", "MAX GAP"], map(row, layers))


def _short(name: str) -> str:
    """A converter joins the names of all that it fused, and the last ones tell most."""
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


def _verdict(reply: Mapping[str, Any]) -> list[str]:
    total, first = len(reply["layers"]), reply["first"]
    compared = sum(layer["matched"] is not None for layer in reply["layers"])
    lines = [f"{total - compared:,} of {total:,} nodes have no counterpart, and were not compared."] * (
        compared < total
    )
    if first is None:
        return [f"{'All' if compared == total else 'The'} {compared:,} compared nodes agree.", *lines]
    found = "The first difference is at node {node}, {op}: {count:,} of {size:,} elements.".format_map(first)
    places = [f"  at {each['index']}: {each['value']} here, {each['other']} there" for each in first["places"][:4]]
    return [found, *places, *filter(None, [first["rule"]]), *lines]

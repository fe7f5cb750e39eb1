"""`tensorops diff`, which works in this process."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from glob import glob
from pathlib import Path
from typing import Any

from tensorops.ops import importers
from tensorops.ops.diffing import files
from tensorops.ops.diffing.diff import Diff
from tensorops.ops.engine import Engine
from tensorops.ops.files import read_or_map
from tensorops.ops.programs import Program
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.codecs import tensor_files
from tensorops.schemas.diffing import MOST_DB, DiffRequest
from tensorops.schemas.errors import InvalidRequest, NotFound
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import TRUSTED, Limits
from tensorops.schemas.messages import about, listing, validate
from tensorops.schemas.program_files import TFLITE, read
from tensorops.service.cli.comparing import tolerance_of
from tensorops.service.cli.display import print_json, print_seed, print_table, printable, progress_bar
from tensorops.service.cli.files import read_array

_LONGEST_NAME = 40
_MOST_NAMED = 3  # of the worst layers


def diff(options: argparse.Namespace) -> int:
    if bool(options.other) == bool(options.observed):
        raise InvalidRequest("give either a second model, before --input, or a dump with --observed")
    if options.samples and (options.input or options.observed):
        raise InvalidRequest("--samples goes in place of --input, and only with a second model")
    others = [options.other] if options.other else options.observed
    with about(f"cannot compare {printable(options.model)} with {listing(map(printable, others))}"):
        try:
            reply = _compare(options)
        except OSError as error:
            raise InvalidRequest(f"{printable(error.filename)}: {error.strerror}") from None
    if options.json:
        print_json(reply)
    else:
        _print_layers([layer for layer in reply["layers"] if options.all or layer["matched"] is not None])
        print("", *map(printable, [*_losses(reply), *_verdict(reply, options.min_sqnr)]), sep="\n")
        print_seed(reply.get("seed"))
    return int(not reply["agree"])


def _compare(options: argparse.Namespace) -> dict[str, Any]:
    engine, paths = Engine(EngineSettings()), _matching(options.samples)
    models = zip((options.model, options.other), _signatures(options), strict=True)
    program, against = (path and _program(path, signature, engine.limits) for path, signature in models)
    tolerance = (tolerance_of(options) or {}) | ({} if options.min_sqnr is None else {"min_sqnr_db": options.min_sqnr})
    fields = files.as_fields(program, _filed(options.input), _filed(options.observed))
    spec = {"against": against and "other", "tolerance": tolerance or None, "seed": options.seed}
    request = validate(DiffRequest, {**fields, **spec})
    compared = Diff(engine, request, program, against, partial(read_input, limits=engine.limits))
    if not paths:
        for sample in compared.samples():
            compared.add(sample)
        return compared.reply()
    with progress_bar("samples") as advance:
        for done, path in enumerate(paths):
            advance(done, len(paths))
            filed = _filed([path])
            with about(printable(path)):
                for sample in compared.read(files.as_inputs(program, filed)):
                    compared.add(sample)
    return compared.reply()


def _matching(patterns: Sequence[str]) -> list[str]:
    """A shell may have expanded them already."""
    found = []
    for pattern in patterns:
        if not (paths := [pattern] if Path(pattern).is_file() else sorted(glob(pattern, recursive=True))):  # noqa: PTH207
            raise NotFound(f"no file matches {printable(pattern)}")
        found += paths
    return found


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
            content = read_or_map(Path(path)) if Path(path).is_file() else Path(path).read_bytes()
            if isinstance(form := tensor_files.format_of(content), tensor_files.LibraryFormat):
                filed = [files.Filed(Path(path).stem, read_array(form, content), is_named=False)]
            else:
                filed = files.filed_in(path, content, TRUSTED)
        found += [each._replace(name=name, is_named=True) for each in filed] if name else filed
    return found


def _print_layers(layers: Sequence[Mapping[str, Any]]) -> None:
    columns = {
        "SIZE": ("size", "d"),
        "DIFFER": ("count", "d"),
        "OWN": ("own_count", "d"),
        "MAX GAP": ("max_abs", ".3g"),
    }
    if any(layer["count"] for layer in layers):
        columns |= {"SQNR": ("sqnr_db", ".1f"), "OWN SQNR": ("own_sqnr_db", ".1f"), "CLIPPED": ("saturated", ".2%")}

    def row(layer: Mapping[str, Any]) -> list[object]:
        figures = ["-" if layer[field] is None else format(layer[field], form) for field, form in columns.values()]
        return [layer["node"], layer["op"], _short(layer["tensor"]), _short(layer["matched"] or "-"), *figures]

    print_table(["NODE", "OP", "TENSOR", "MATCHED", *columns], map(row, layers))


def _short(name: str) -> str:
    """A converter joins the names of all that it fused, and the last ones tell most."""
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


def _losses(reply: Mapping[str, Any]) -> Iterator[str]:
    layers = {layer["node"]: layer for layer in reply["layers"]}
    if reply["worst"]:
        yield "The layers that lose most by themselves:"
    for layer in map(layers.__getitem__, reply["worst"][:_MOST_NAMED]):
        gain = (
            "" if layer["gain_db"] is None else f" Without its loss the outputs would gain {layer['gain_db']:.1f} dB."
        )
        yield "  node {node}, {op}: {own_sqnr_db:.1f} dB.".format_map(layer) + gain
        if layer["rule"] and layer["own_count"] != 0 and layer["node"] != (reply["first"] or {}).get("node"):
            yield f"    {layer['rule']}"
    samples = f" over {reply['samples']:,} samples" * (reply["samples"] > 1)
    for output in reply["outputs"]:
        if output["rule"]:
            yield f"The outputs differ. {output['rule']}"
        elif output["sqnr_db"] < MOST_DB:
            figures = "{sqnr_db:.1f} dB, and a cosine of {cosine:.4f}".format_map(output)
            yield f"The output {_short(output['name'])} has {figures}{samples}."


def _verdict(reply: Mapping[str, Any], least_db: float | None) -> Iterator[str]:
    total, first = len(reply["layers"]), reply["first"]
    compared = sum(layer["matched"] is not None for layer in reply["layers"])
    if compared < total:
        yield f"{total - compared:,} of {total:,} nodes have no counterpart, and were not compared."
    if first and first["count"]:
        yield "The first difference is at node {node}, {op}: {count:,} of {size:,} elements.".format_map(first)
        yield from (
            f"  at {each['index']}: {each['value']} here, {each['other']} there" for each in first["places"][:4]
        )
        yield from filter(None, [first["rule"]])
    if least_db is not None:
        yield f"The outputs {'reach' if reply['agree'] else 'do not reach'} {least_db:g} dB."
    elif reply["agree"]:
        yield f"{'All' if compared == total else 'The'} {compared:,} compared nodes agree."

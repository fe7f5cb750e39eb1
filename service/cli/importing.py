"""`tensorops programs import`: a Triton model repository as stored programs."""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import text_format

from tensorops.client import Client
from tensorops.schemas.errors import Forbidden, InvalidRequest, TensorOpsError, Unauthorized, Unavailable
from tensorops.schemas.messages import listing, quote
from tensorops.service.cli.connection import with_client
from tensorops.service.cli.display import print_json, printable
from tensorops.service.cli.stored import VERSIONS

_CONFIG = "config.pbtxt"
_FILES = ("model.onnx", "model.tflite")
_VERSION = re.compile("[1-9][0-9]*")  # Triton passes over any other folder.
_RUNS_OUR_FORMATS = re.compile("|onnxruntime(_onnx)?|openvino|.*(tflite|tensorflow_lite|litert).*")
_REFUSED = ("sequence_batching", "ensemble_scheduling", "batch_input", "batch_output", "model_repository_agents")
_BRACKETS = {"{": "}", "<": ">"}

_Message: TypeAlias = defaultdict[str, list[Any]]
"""Each field's values, which are messages or text."""


def import_repository(options: argparse.Namespace) -> int:
    models = _folders_in(options.folder)
    if not any(_versions_in(model) or (model / _CONFIG).exists() for model in models):
        raise InvalidRequest(f"{options.folder} is not a model repository, which has files such as NAME/1/model.onnx")
    stored: list[Any] = []
    refused: list[dict[str, str]] = []
    for model in models:
        for name, reason in with_client(options.url, partial(_import_model, model, stored)):
            refused.append({"name": name, "reason": reason})
            print(f"tensorops: not imported: {printable(name)}: {printable(reason)}", file=sys.stderr)
    if options.json:
        print_json({"versions": stored, "not_imported": refused})
    else:
        VERSIONS.print(stored, as_json=False)
    return int(bool(refused))


def _import_model(model: Path, stored: list[Any], client: Client) -> list[tuple[str, str]]:
    """Adds to `stored`, and gives each name that was not taken with the reason. Only the highest becomes current."""
    try:
        versions, files = _read_config(model)
    except (InvalidRequest, OSError) as error:
        return [(model.name, _reason(error))]
    refused, taken = [], set[int]()
    for version in versions:
        name, is_highest = f"{model.name}@{version}", version == versions[-1]
        try:
            client.put_program(name, _model_file(model / str(version), files), activate=is_highest)
            taken.add(version)
        except (Unauthorized, Forbidden, Unavailable):
            raise
        except (TensorOpsError, OSError) as error:
            refused.append((name, _reason(error) + "; no other version was made current" * bool(is_highest and taken)))
    kept = [entry for entry in client.list_versions(model.name) if entry["version"] in taken] if taken else []
    stored += kept
    dropped = sorted(taken - {entry["version"] for entry in kept})
    reason = "the service keeps only the newest versions (TENSOROPS_KEPT_VERSIONS)"
    return [*((f"{model.name}@{version}", reason) for version in dropped), *refused]


def _reason(error: Exception) -> str:
    return error.detail if isinstance(error, TensorOpsError) else str(error)


def _folders_in(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if each.is_dir() and not each.name.startswith("."))


def _versions_in(model: Path) -> list[int]:
    return sorted(int(each.name) for each in _folders_in(model) if _VERSION.fullmatch(each.name))


def _served(config: _Message, versions: list[int]) -> list[int]:
    """Without a policy Triton serves only the highest. The others are taken too then, to roll back to."""
    for policy in config["version_policy"]:
        for specific in policy["specific"]:
            versions = sorted({*map(int, specific["versions"])})
        for latest in policy["latest"]:
            versions = versions[::-1][: sum(map(int, latest["num_versions"]))][::-1]
    if not versions:
        raise InvalidRequest("it has no version to serve, in a folder such as 1/")
    return versions


def _model_file(folder: Path, names: Sequence[str]) -> Path:
    """An ONNX model with external data may be a folder."""
    for path in (folder / name for name in names if Path(name).name == name != ".."):
        if (file := path / _FILES[0] if path.is_dir() else path).is_file():
            return file
    found = sorted(each.name for each in folder.iterdir())
    raise InvalidRequest(
        f"it has no {listing(names, 'or')}, and only ONNX and TFLite models run; found {listing(found)}"
    )


def _read_config(model: Path) -> tuple[list[int], Sequence[str]]:
    """The versions to take, and the names that a version's file may have. What concerns only speed is passed over."""
    try:
        text = (model / _CONFIG).read_text() if (model / _CONFIG).exists() else ""
        config = _parse(text_format.Tokenizer(text.splitlines()), end="")
        if unsupported := [*_unsupported(config)]:
            raise InvalidRequest(f"its {_CONFIG} has {listing(unsupported)}, which tensorops does not support")
        return _served(config, _versions_in(model)), [
            *filter(None, map(str, config["default_model_filename"]))
        ] or _FILES
    except (text_format.ParseError, ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"its {_CONFIG} cannot be read: {error}") from None


def _unsupported(config: _Message) -> Iterator[str]:
    for field in ("platform", "backend"):
        yield from (f"the {field} {quote(each)}" for each in config[field] if not _RUNS_OUR_FORMATS.fullmatch(each))
    yield from (field for field in _REFUSED if config[field])
    for tensor in (*config["input"], *config["output"]):
        if tensor["reshape"]:
            yield f"a reshape of {listing(map(quote, tensor['name']))}"
        if _is_true(tensor["allow_ragged_batch"]):
            yield f"allow_ragged_batch for {listing(map(quote, tensor['name']))}"
    if any(_is_true(policy["decoupled"]) for policy in config["model_transaction_policy"]):
        yield "a decoupled model_transaction_policy"


def _is_true(values: list[str]) -> bool:
    return any(map(text_format.ParseBool, values))


def _parse(tokens: Any, end: str) -> _Message:
    """Protobuf's text format. Its own parser needs the whole schema, since it cannot skip a list of messages."""

    def value() -> Any:
        if tokens.token.startswith(("'", '"')):
            return tokens.ConsumeString()
        if not (token := tokens.token):
            raise tokens.ParseError("Expected a value.")
        tokens.NextToken()
        return _parse(tokens, _BRACKETS[token]) if token in _BRACKETS else token

    message: _Message = defaultdict(list)
    while not tokens.TryConsume(end):
        values = message[tokens.ConsumeIdentifier()]
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(value())
                tokens.TryConsume(",")
        else:
            values.append(value())
        tokens.TryConsume(";" if tokens.token == ";" else ",")
    return message

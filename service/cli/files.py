"""Reads tensor arguments from files and literals, and writes results to files."""

import argparse
import os
import re
import sys
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, get_args

import numpy as np

from tensorops.ops.files import read_or_map, replacing
from tensorops.schemas.codecs import JSON, Buffer, npy, safetensors, tensor_files
from tensorops.schemas.codecs import text as text_codec
from tensorops.schemas.codecs.stored import Selection
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidRequest, InvalidTensor, NotFound
from tensorops.schemas.inputs import ImageMode, read_input
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.messages import about, listing, quote
from tensorops.schemas.tensors import Scalar
from tensorops.service.cli import spreadsheets
from tensorops.service.cli.display import as_reply, print_outputs, print_seed, printable

_LITERAL = re.compile(r"\s*([\[{]|[-+]?\.?[0-9][-+.0-9eE]*$|(true|false|-?inf|-?infinity|nan)$)", re.IGNORECASE)
_ANY_SIZE = TRUSTED.model_copy(update={"max_body_bytes": sys.maxsize})
_is_file = os.path.exists  # `Path.exists` raises for a literal that is too long for a file's name.


def read_operands(arguments: Sequence[str], options: argparse.Namespace) -> list[Any] | dict[str, Any]:
    """A map if the arguments are written `name=tensor`, and else a list."""
    named = [re.fullmatch(r"(\w+)=(.*)", text, re.DOTALL) for text in arguments if not _is_file(text)]
    if not any(named):
        return [read_tensor(text, options) for text in arguments]
    operands = {match[1]: read_tensor(match[2], options) for match in named if match}
    if len(operands) < len(arguments):
        raise InvalidRequest("name every operand, each once, or none of them")
    return operands


def read_attrs(arguments: Sequence[str]) -> dict[str, Any]:
    if not all("=" in text for text in arguments):
        raise InvalidRequest("write an attr as name=value, such as --attr axis=0")
    pairs = [text.split("=", 1) for text in arguments]
    if len(dict(pairs)) < len(pairs):
        raise InvalidRequest("an attr is given twice; for several axes, write a list, as in --attr axis=[0,1]")
    return {name: _literal(value) if _LITERAL.match(value) or value == "null" else value for name, value in pairs}


def read_tensor(argument: str, options: argparse.Namespace) -> Any:
    """A file, `file.npz:key`, `photo.jpg:RGB`, `file.csv:dtype`, `ref:name`, or a literal such as `0.5` or `[1, 2]`."""
    if not _is_file(argument):
        if _LITERAL.match(argument):
            with about(quote(argument)):
                return _literal(argument)
        if argument.startswith("ref:"):
            return {"ref": argument[4:]}
    name, _, suffix = (argument, "", "") if _is_file(argument) or ":" not in argument else argument.rpartition(":")
    csv_format = spreadsheets.Format(options.header, options.delimiter, options.decimal, options.skip_rows)
    with about(printable(name)):
        return _read_file(Path(name), suffix, csv_format)


def read_json(path: Path) -> Any:
    with about(printable(path)):
        return JSON.decode(path.read_bytes(), TRUSTED)


def _literal(text: str) -> Any:
    if text.lstrip()[:1] in ("[", "{") or text == "null":
        return JSON.decode(text.encode(errors="replace"), TRUSTED)
    return spreadsheets.scalar(text)


def _read_file(path: Path, suffix: str, csv_format: spreadsheets.Format) -> Any:
    if not path.exists():
        raise NotFound("there is no such file")
    content = read_or_map(path) if path.is_file() else path.read_bytes()  # a pipe cannot be mapped
    form = tensor_files.format_of(content)
    if form := form or (tensor_files.NPY if path.suffix.lower() == ".npy" else None):
        return read_array(form, content, suffix)
    if path.suffix.lower() == ".json" or text_codec.decode(bytes(content[:256])).lstrip().startswith(("[", "{")):
        return _from_document(JSON.decode(content, TRUSTED), suffix)
    return _from_document(spreadsheets.read(bytes(content), csv_format, may_round=bool(suffix)), suffix)


def read_array(form: tensor_files.Format | tensor_files.LibraryFormat, content: Buffer, suffix: str = "") -> Array:
    from tensorops.service.jobs.files.library_arrays import read_content

    return read_content(form, content, _selection(suffix, form.options), _ANY_SIZE)


def _from_document(document: Any, suffix: str) -> Any:
    if type(document) is dict and type(document.get("outputs")) is list:  # a reply, or the output of --json
        by_name = {str(output.get("name")): output for output in document["outputs"] if type(output) is dict}
        document = by_name[_selection(suffix).choose_one(list(by_name))]
    elif suffix and (type(document) is dict or DType._missing_(suffix) is None):
        raise InvalidRequest(f"{quote(suffix)} is not a dtype, or the file states its own")
    elif suffix:
        document = {"dtype": suffix, "data": document}
    if type(document) is dict and "ref" in document:
        return document
    given = read_input(document, TRUSTED)
    if isinstance(given, Scalar):
        return given.value
    device, tile_set = given.placement
    return (
        {"data": given.array, "device": device, "tile_set": tile_set}
        if tile_set or device not in (None, "cpu")
        else given.array
    )


def _selection(suffix: str, options: Collection[str] = ()) -> Selection:
    """What follows a file's name is an image's mode, a table's columns with commas between, or an array's name."""
    if "mode" in options and suffix in get_args(ImageMode):
        return Selection(mode=suffix)
    array = suffix.split(",") if "columns" in options and "," in suffix else suffix or None
    return Selection(array, remedy="pick one by adding :NAME after the file's name")


def deliver(outputs: Mapping[str, Any], options: argparse.Namespace) -> None:
    """Writes the outputs to the file that `-o` names, and prints them if there is none or with `--json`."""
    if options.output:
        write_outputs(options.output, outputs)
    if options.json or not options.output:
        print_outputs(outputs, as_json=options.json)
    if not options.json:
        print_seed(getattr(outputs, "seed", None))


def write_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    """Writes the format that the suffix names. The file is replaced atomically, so it may be one of the inputs."""
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz", ".safetensors", ".json", ".csv"):
        raise InvalidRequest(
            f"cannot tell the format of {printable(path)}; use .npy, .npz, .safetensors, .json or .csv"
        )
    if suffix != ".json" and not all(isinstance(output, np.ndarray) for output in outputs.values()):
        raise InvalidRequest("a stored result has no data to write; fetch it with `tensorops tensors get`")
    if suffix in (".npy", ".csv") and len(outputs) != 1:
        raise InvalidRequest(f"a {suffix} file cannot hold {listing(map(quote, outputs))}; use .npz or .safetensors")
    if not path.parent.is_dir():
        raise NotFound(f"there is no folder {printable(path.parent)}")
    with replacing(path) as file:
        _write(file, suffix, outputs)


def _write(file: BinaryIO, suffix: str, outputs: Mapping[str, Any]) -> None:
    if suffix == ".safetensors":
        file.writelines(safetensors.encode(outputs))
    elif suffix == ".json":
        text = JSON.encode(as_reply(outputs))
        file.writelines([text] if isinstance(text, bytes) else text)
    elif suffix == ".npy":
        file.writelines(npy.encode(*outputs.values()))
    elif suffix == ".csv":
        _write_csv(file, *outputs.values())
    else:  # `np.savez` would lose bfloat16's dtype, fail on the name "file" and drop an array named "allow_pickle".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    member.writelines(npy.encode(array))


@np.errstate(invalid="ignore")
def _write_csv(file: BinaryIO, array: Array) -> None:
    """Floats get the digits of their exact float64 value, as in JSON."""
    if array.ndim > 2:
        raise InvalidTensor(f"CSV has rows and columns, but the result has {array.ndim} axes; use .npy")
    if array.dtype.kind not in "iu":
        array = np.where(array, "true", "false") if array.dtype == bool else array.astype(np.float64, copy=False)
    is_column = array.dtype.kind == "f" and array.shape[1:] in ((), (1,))
    if is_column and all(re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}|[^.]*", str(x)) for x in array.flat):
        array = np.array([f"{x}0" if "." in str(x) else str(x) for x in array.flat])  # 1.125 could be in thousands.
    np.savetxt(file, np.atleast_1d(array), fmt="%s", delimiter=",")

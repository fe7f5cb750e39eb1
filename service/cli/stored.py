"""`tensorops tensors` and `tensorops programs`: what a service keeps."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorops.service.cli.computing import TENSORS, add_csv_format, add_output, deliver
from tensorops.service.cli.connecting import add_command, connected


def add_to(commands: Any) -> None:
    tensors = commands.add_parser("tensors", help="put, get, swap, list and delete resident tensors")
    actions = tensors.add_subparsers(title="actions", metavar="ACTION", required=True)
    add_command(actions, "list", _list_tensors, "list resident tensors")
    put = add_command(actions, "put", _put_tensor, "keep a tensor under a name", epilog=TENSORS)
    get = add_command(actions, "get", _get_tensor, "fetch a resident tensor")
    swap = add_command(actions, "swap", _swap_tensor, "replace a tensor and fetch its old value", epilog=TENSORS)
    for action in (put, get, swap, add_command(actions, "delete", _delete_tensor, "delete a resident tensor")):
        action.add_argument("name")
    put.add_argument("tensor")
    add_csv_format(put)
    put.add_argument("--device", help="such as ipu:0")
    put.add_argument("--ttl", type=float, metavar="SECONDS", help="how long to keep it")
    get.add_argument("--slice", help="as in NumPy, such as 1:3,:")
    add_output(get)
    swap.add_argument("tensor", help="the new value, or a scalar to fill with")
    add_csv_format(swap)
    add_output(swap)

    programs = commands.add_parser("programs", help="put, run, list and delete stored programs")
    actions = programs.add_subparsers(title="actions", metavar="ACTION", required=True)
    add_command(actions, "list", _list_programs, "list stored programs")
    put = add_command(actions, "put", _put_program, "keep a program under a name")
    run = add_command(actions, "run", _run_program, "run a stored program", epilog=TENSORS)
    for action in (put, run, add_command(actions, "delete", _delete_program, "delete a stored program")):
        action.add_argument("name")
    put.add_argument("file", type=Path, help="a .onnx model, or a definition in JSON")
    run.add_argument("inputs", nargs="*", metavar="TENSOR", help="in order, or all as NAME=TENSOR")
    add_csv_format(run)
    add_output(run)


def _show_tensors(entries: Sequence[Mapping[str, Any]], document: Any, options: argparse.Namespace) -> None:
    from tensorops.service.cli.display import print_json, print_table

    columns = ("name", "dtype", "shape", "device", "version", "bytes", "expires_at")
    if options.json:
        print_json(document)
    else:
        print_table(
            [column.upper() for column in columns], ([entry.get(column) for column in columns] for entry in entries)
        )


def _list_tensors(options: argparse.Namespace) -> None:
    with connected(options) as client:
        entries = client.list_tensors()
    _show_tensors(entries, {"tensors": entries}, options)


def _put_tensor(options: argparse.Namespace) -> None:
    from tensorops.service.cli.files import read_tensor

    with connected(options) as client:
        entry = client.put_tensor(
            options.name, read_tensor(options.tensor, options), device=options.device, ttl=options.ttl
        )
    _show_tensors([entry], entry, options)


def _get_tensor(options: argparse.Namespace) -> None:
    with connected(options) as client:
        array = client.get_tensor(options.name, options.slice)
    deliver({options.name: array}, options)


def _swap_tensor(options: argparse.Namespace) -> None:
    from tensorops.schemas.errors import TensorOpsError
    from tensorops.service.cli.display import print_outputs
    from tensorops.service.cli.files import read_tensor

    with connected(options) as client:
        old = {options.name: client.swap_tensor(options.name, read_tensor(options.tensor, options))}
    try:
        deliver(old, options)
    except (TensorOpsError, OSError):
        print_outputs(old, as_json=True)  # The service no longer has the old value, so it must not be lost.
        raise


def _delete_tensor(options: argparse.Namespace) -> None:
    with connected(options) as client:
        client.delete_tensor(options.name)


def _show_programs(entries: Sequence[Mapping[str, Any]], document: Any, options: argparse.Namespace) -> None:
    from tensorops.service.cli.display import print_json, print_table

    def names(ports: Sequence[Mapping[str, Any]]) -> str:
        return ", ".join(port["name"] for port in ports)

    if options.json:
        print_json(document)
    else:
        print_table(
            ["NAME", "INPUTS", "OUTPUTS"],
            ((each["name"], names(each["inputs"]), names(each["outputs"])) for each in entries),
        )


def _list_programs(options: argparse.Namespace) -> None:
    with connected(options) as client:
        entries = client.list_programs()
    _show_programs(entries, {"programs": entries}, options)


def _put_program(options: argparse.Namespace) -> None:
    from tensorops.schemas.errors import InvalidRequest
    from tensorops.service.cli.files import read_json

    program = options.file.read_bytes() if options.file.suffix.lower() == ".onnx" else read_json(options.file)
    if not isinstance(program, bytes | dict):
        raise InvalidRequest('a definition is a map, such as {"expr": "x + y"}')
    with connected(options) as client:
        entry = client.put_program(options.name, program)
    _show_programs([entry], entry, options)


def _run_program(options: argparse.Namespace) -> None:
    from tensorops.service.cli.files import read_operands

    with connected(options) as client:
        outputs = client.run_program(options.name, read_operands(options.inputs, options))
    deliver(outputs, options)


def _delete_program(options: argparse.Namespace) -> None:
    with connected(options) as client:
        client.delete_program(options.name)

"""`tensorops tensors` and `tensorops programs`."""

import argparse

from tensorops.schemas.errors import InvalidRequest, TensorOpsError
from tensorops.service.cli.connection import connect
from tensorops.service.cli.display import Table, print_outputs
from tensorops.service.cli.files import deliver, read_json, read_operands, read_tensor

_TENSORS = Table("tensors", ["name", "dtype", "shape", "device", "version", "bytes", "expires_at"])
_PROGRAMS = Table(
    "programs",
    ["name", "inputs", "outputs"],
    lambda entry: entry | {side: ", ".join(port["name"] for port in entry[side]) for side in ("inputs", "outputs")},
)


def list_tensors(options: argparse.Namespace) -> None:
    with connect(options.url) as client:
        entries = client.list_tensors()
    _TENSORS.print(entries, as_json=options.json)


def put_tensor(options: argparse.Namespace) -> None:
    tensor = read_tensor(options.tensor, options)
    with connect(options.url) as client:
        entry = client.put_tensor(options.name, tensor, device=options.device, ttl=options.ttl)
    _TENSORS.print(entry, as_json=options.json)


def get_tensor(options: argparse.Namespace) -> None:
    with connect(options.url) as client:
        array = client.get_tensor(options.name, options.slice)
    deliver({options.name: array}, options)


def swap_tensor(options: argparse.Namespace) -> None:
    with connect(options.url) as client:
        old = {options.name: client.swap_tensor(options.name, read_tensor(options.tensor, options))}
    try:
        deliver(old, options)
    except (TensorOpsError, OSError):
        print_outputs(old, as_json=True)  # The service no longer has the old value, so it must not be lost.
        raise


def delete_tensor(options: argparse.Namespace) -> None:
    with connect(options.url) as client:
        client.delete_tensor(options.name)


def list_programs(options: argparse.Namespace) -> None:
    with connect(options.url) as client:
        entries = client.list_programs()
    _PROGRAMS.print(entries, as_json=options.json)


def put_program(options: argparse.Namespace) -> None:
    program = options.file.read_bytes() if options.file.suffix.lower() == ".onnx" else read_json(options.file)
    if not isinstance(program, bytes | dict):
        raise InvalidRequest('a definition is a map, such as {"expr": "x + y"}')
    with connect(options.url) as client:
        entry = client.put_program(options.name, program)
    _PROGRAMS.print(entry, as_json=options.json)


def run_program(options: argparse.Namespace) -> None:
    with connect(options.url) as client:
        outputs = client.run_program(options.name, read_operands(options.inputs, options))
    deliver(outputs, options)


def delete_program(options: argparse.Namespace) -> None:
    with connect(options.url) as client:
        client.delete_program(options.name)

"""`tensorops tensors` and `tensorops programs`."""

import argparse
import re

from tensorops.client.replies import Port
from tensorops.schemas.errors import TensorOpsError
from tensorops.service.cli.connection import with_client
from tensorops.service.cli.display import Table, print_outputs
from tensorops.service.cli.files import deliver, read_operands, read_tensor

_NUMBERS = re.compile(r"[-0-9, ]+")
_TENSORS = Table("tensors", ["name", "dtype", "shape", "device", "version", "bytes", "expires_at"])
_PROGRAMS = Table(
    "programs",
    ["name", "inputs", "outputs"],
    lambda entry: dict(entry) | {side: ", ".join(map(_names_of, entry[side])) for side in ("inputs", "outputs")},
)


def _names_of(port: Port) -> str:
    return " or ".join([port["name"], *port.get("aliases", ())])


def list_tensors(options: argparse.Namespace) -> None:
    _TENSORS.print(with_client(options.url, lambda client: client.list_tensors(options.prefix)), as_json=options.json)


def put_tensor(options: argparse.Namespace) -> None:
    name, tensor = options.name, read_tensor(options.tensor, options)
    entry = with_client(
        options.url, lambda client: client.put_tensor(name, tensor, device=options.device, ttl=options.ttl)
    )
    _TENSORS.print(entry, as_json=options.json)


def get_tensor(options: argparse.Namespace) -> None:
    array = with_client(options.url, lambda client: client.get_tensor(options.name, options.slice))
    deliver({options.name: array}, options)


def swap_tensor(options: argparse.Namespace) -> None:
    tensor = read_tensor(options.tensor, options)
    old = {options.name: with_client(options.url, lambda client: client.swap_tensor(options.name, tensor))}
    try:
        deliver(old, options)
    except (TensorOpsError, OSError):
        print_outputs(old, as_json=True)  # The service no longer has the old value, so it must not be lost.
        raise


def patch_tensor(options: argparse.Namespace) -> None:
    """`options.kind` is set, add or append."""
    patch = {options.kind: read_tensor(options.tensor, options), "slice": options.slice}
    if options.rows is not None:
        patch["rows"] = read_tensor(f"[{options.rows}]" if _NUMBERS.fullmatch(options.rows) else options.rows, options)
    _TENSORS.print(
        with_client(options.url, lambda client: client.patch_tensor(options.name, **patch)), as_json=options.json
    )


def delete_tensor(options: argparse.Namespace) -> None:
    with_client(options.url, lambda client: client.delete_tensor(options.name))


def list_programs(options: argparse.Namespace) -> None:
    _PROGRAMS.print(with_client(options.url, lambda client: client.list_programs(options.prefix)), as_json=options.json)


def put_program(options: argparse.Namespace) -> None:
    entry = with_client(
        options.url, lambda client: client.put_program(options.name, options.file, signature=options.signature)
    )
    _PROGRAMS.print(entry, as_json=options.json)


def run_program(options: argparse.Namespace) -> None:
    inputs, asked = (
        read_operands(options.inputs, options),
        {"outputs": options.tensor, "all_tensors": options.all_tensors, "seed": options.seed},
    )
    deliver(with_client(options.url, lambda client: client.run_program(options.name, inputs, **asked)), options)


def delete_program(options: argparse.Namespace) -> None:
    with_client(options.url, lambda client: client.delete_program(options.name))

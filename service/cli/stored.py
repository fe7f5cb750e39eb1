"""`tensorops tensors` and `tensorops programs`."""

import argparse
import re
from collections.abc import Mapping
from typing import Any

from tensorops.client.replies import Port
from tensorops.schemas.errors import InvalidRequest, TensorOpsError
from tensorops.schemas.inputs import split_version
from tensorops.service.cli.connection import with_client
from tensorops.service.cli.display import Table, print_outputs
from tensorops.service.cli.files import deliver, read_operands, read_tensor

_NUMBERS = re.compile(r"[-0-9, ]+")
_TENSORS = Table("tensors", ["name", "dtype", "shape", "device", "version", "bytes", "expires_at"])
_PROGRAMS = Table(
    "programs",
    ["name", "version", "current", "inputs", "outputs"],
    lambda entry: dict(entry) | {side: ", ".join(map(_names_of, entry[side])) for side in ("inputs", "outputs")},
)
VERSIONS = Table("versions", ["name", "version", "current", "digest", "created_at", "replaced_at"])
_STATS = Table(
    "model_stats",
    ["name", "version", "successes", "failures", "runs", "queue_ms", "compute_ms", "total_ms"],
    lambda entry: _means(entry),
)


def _means(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Times are for each call that succeeded."""
    stats, columns = (
        entry["inference_stats"],
        {"queue_ms": "queue", "compute_ms": "compute_infer", "total_ms": "success"},
    )
    counts = {
        "successes": stats["success"]["count"],
        "failures": stats["fail"]["count"],
        "runs": entry["execution_count"],
    }
    means = {column: f"{stats[key]['ns'] / max(counts['successes'], 1) / 1e6:.3f}" for column, key in columns.items()}
    return {**entry, **counts, **means}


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
    terms = {name: getattr(options, name) for name in ("signature", "activate", "if_version", "idempotency_key")}
    entry = with_client(options.url, lambda client: client.put_program(options.name, options.file, **terms))
    _PROGRAMS.print(entry, as_json=options.json)


def list_versions(options: argparse.Namespace) -> None:
    VERSIONS.print(with_client(options.url, lambda client: client.list_versions(options.name)), as_json=options.json)


def activate_program(options: argparse.Namespace) -> None:
    name, named = split_version(options.name)
    if not (version := options.version or named):
        raise InvalidRequest(f"give the version, as in `activate {name} 3`")
    entry = with_client(
        options.url, lambda client: client.activate_program(options.name, version, if_version=options.if_version)
    )
    VERSIONS.print(entry, as_json=options.json)


def roll_back_program(options: argparse.Namespace) -> None:
    VERSIONS.print(
        with_client(options.url, lambda client: client.roll_back_program(options.name)), as_json=options.json
    )


def print_program_stats(options: argparse.Namespace) -> None:
    _STATS.print(with_client(options.url, lambda client: client.get_program_stats(options.name)), as_json=options.json)


def run_program(options: argparse.Namespace) -> None:
    inputs, asked = (
        read_operands(options.inputs, options),
        {"outputs": options.tensor, "all_tensors": options.all_tensors, "seed": options.seed},
    )
    deliver(with_client(options.url, lambda client: client.run_program(options.name, inputs, **asked)), options)


def delete_program(options: argparse.Namespace) -> None:
    with_client(options.url, lambda client: client.delete_program(options.name, if_version=options.if_version))

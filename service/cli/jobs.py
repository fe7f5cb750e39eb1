"""`tensorops jobs`."""

import argparse
import sys
from collections.abc import Container, Iterable
from typing import Any

from tensorops.client import Client
from tensorops.client.replies import ProgramEntry
from tensorops.schemas.errors import InvalidRequest, TensorOpsError
from tensorops.schemas.messages import listing, quote
from tensorops.service.cli.connection import with_client
from tensorops.service.cli.display import Table, as_reply, print_json, printable, progress_bar
from tensorops.service.cli.files import deliver, read_json, read_tensor

_JOBS = Table(
    "jobs",
    ["id", "state", "done", "failed", "total", "created", "name", "reason"],
    lambda job: {
        **job,
        **job["progress"],
        "created": job["created_at"],
        "reason": job["waiting_for"] or job["reason"],
    },
)
_MOST_FAILURES = 50  # that are listed after watching


def submit(options: argparse.Namespace) -> int:
    document = read_json(options.file)
    is_job = type(document) is dict and "items" in document and document.keys() <= {"items", "name"}
    items, name = (document["items"], document.get("name")) if is_job else (document, None)
    if type(items) is not list or not all(type(item) is dict for item in items):
        raise InvalidRequest('the file must hold {"items": [...]}, or just the list, and each item must be a map')
    return _submit(items, options.name or name, options)


def map_program(options: argparse.Namespace) -> int:
    inputs = _other_inputs(options)
    name = options.input or _left_over(
        with_client(options.url, lambda client: client.get_program(options.program)), inputs
    )
    array = options.array if options.array[1:] else next(iter(options.array), None)
    each = {**_location(options.pattern, options), "array": array, "mode": options.mode}
    each |= {"units": options.units} if options.units else {}
    dims = None if options.dims is None else [part.strip() for part in options.dims.split(",") if part.strip()]
    flags = {"dims": dims, "skip_existing": options.skip_existing, "overwrite": options.overwrite}
    outputs = [{"uri": template, **flags} for template in options.output]
    item = {
        "program": options.program,
        "each": {name: each},
        "inputs": inputs,
        "outputs": outputs,
        "seed": options.seed,
    }
    return _submit([item], options.name, options)


def _other_inputs(options: argparse.Namespace) -> dict[str, Any]:
    inputs = {}
    for argument in options.inputs:
        name, is_named, value = argument.partition("=")
        if not is_named:
            raise InvalidRequest(
                f"expected NAME=TENSOR, got {quote(argument)}; if the shell expanded the pattern, put that in quotes"
            )
        inputs[name] = _location(value[4:], options) if value.startswith("uri:") else read_tensor(value, options)
    return inputs


def _location(uri: str, options: argparse.Namespace) -> dict[str, Any]:
    return {"uri": uri, "decode": options.decode, **({"dims": None} if options.drop_dims else {})}


def _left_over(program: ProgramEntry, given: Container[str]) -> str:
    ports = [
        port
        for port in program["inputs"]
        if not any(name in given for name in (port["name"], *port.get("aliases", ())))
    ]
    names = [port["name"] for port in ports if not port.get("optional")] or [port["name"] for port in ports]
    if len(names) != 1:
        raise InvalidRequest(
            f"the files need one input of the program, and {listing(map(quote, names))} are left; "
            "give the others as NAME=TENSOR, or name it with --input"
        )
    return names[0]


def _submit(items: list[dict[str, Any]], name: str | None, options: argparse.Namespace) -> int:
    key = options.idempotency_key
    job = with_client(options.url, lambda client: client.submit_job(items, name=name, idempotency_key=key))
    if options.watch:
        print(f"submitted {job['id']}", file=sys.stderr)
        return with_client(options.url, lambda client: _follow(client, job["id"], options))
    print_json(job) if options.json else print(job["id"])
    return 0


def retry(options: argparse.Namespace) -> int:
    job = with_client(options.url, lambda client: client.retry_job(options.id))
    if options.watch:
        return watch(options)
    _JOBS.print(job, as_json=options.json)
    return 0


def watch(options: argparse.Namespace) -> int:
    return with_client(options.url, lambda client: _follow(client, options.id, options))


def _follow(client: Client, job_id: str, options: argparse.Namespace) -> int:
    said: set[str] = set()
    with progress_bar(printable(job_id)) as update:
        while True:
            job = client.get_job(job_id, wait=0.25)
            if (line := job["waiting_for"]) and line not in said:
                _say([line])
                said.add(line)
            if job["finished_at"] is not None:
                break
            update(job["progress"]["fraction"], 1)
    _JOBS.print(job, as_json=options.json)
    if job["state"] == "failed":
        failed = client.list_job_failures(job_id)
        _say(map(_about_failure, failed[:_MOST_FAILURES]))
        if more := len(failed[_MOST_FAILURES:]):
            _say([f"and {more:,} more, which `tensorops jobs results {job_id} --failed` lists"])
        _say([f"`tensorops jobs retry {job_id}` runs the failed items again"])
    return int(job["state"] != "succeeded")


def _about_failure(entry: dict[str, Any]) -> str:
    file = f" ({entry['file']})" if entry["file"] else ""
    return f"item {entry['index']}{file}: {entry['error'].code}: {entry['error'].detail}"


def _say(lines: Iterable[str]) -> None:
    for line in lines:
        print(f"tensorops: {printable(line)}", file=sys.stderr)


def list_jobs(options: argparse.Namespace) -> None:
    _JOBS.print(with_client(options.url, Client.list_jobs), as_json=options.json)


def results(options: argparse.Namespace) -> int:
    if options.failed:
        return _list_failures(options)
    if options.index is not None:
        deliver(with_client(options.url, lambda client: client.get_job_result(options.id, options.index)), options)
        return 0
    items = with_client(options.url, lambda client: client.list_job_results(options.id))
    failures = {index: item for index, item in enumerate(items) if isinstance(item, TensorOpsError)}
    successes = {index: item for index, item in enumerate(items) if isinstance(item, dict)}
    if options.json and not options.output:
        entries = (as_reply(item) if isinstance(item, dict) else {"error": item.to_problem()} for item in items)
        print_json({"results": [{"index": index, **entry} for index, entry in enumerate(entries)]})
    else:
        deliver({f"{index}.{name}": out for index, item in successes.items() for name, out in item.items()}, options)
    for index, error in failures.items():
        print(f"tensorops: item {index}: {error.code}: {printable(error.detail)}", file=sys.stderr)
    return int(bool(failures))


def _list_failures(options: argparse.Namespace) -> int:
    if options.index is not None or options.output:
        raise InvalidRequest("--failed lists errors, so it takes no index and no --output")
    failed = with_client(options.url, lambda client: client.list_job_failures(options.id))
    if options.json:
        print_json({"results": [{**entry, "error": entry["error"].to_problem()} for entry in failed]})
    for entry in () if options.json else failed:
        print(printable(_about_failure(entry)))
    return int(bool(failed))


def cancel(options: argparse.Namespace) -> None:
    _JOBS.print(with_client(options.url, lambda client: client.cancel_job(options.id)), as_json=options.json)


def delete(options: argparse.Namespace) -> None:
    with_client(options.url, lambda client: client.delete_job(options.id))

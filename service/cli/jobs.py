"""`tensorops jobs`."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorops.service.cli.computing import add_output, deliver
from tensorops.service.cli.connecting import add_command, connected

if TYPE_CHECKING:
    from tensorops.client import Client


def add_to(commands: Any) -> None:
    jobs = commands.add_parser("jobs", help="submit, watch, list and cancel jobs, and fetch their results")
    actions = jobs.add_subparsers(title="actions", metavar="ACTION", required=True)
    submit = add_command(actions, "submit", _submit, "submit a job, and print its id")
    submit.add_argument("file", type=Path, help='JSON: {"items": [...]}, or just the list')
    submit.add_argument("--watch", action="store_true", help="then wait for it, as `jobs watch` does")
    submit.add_argument("--idempotency-key", metavar="KEY", help="so that submitting again makes no second job")
    add_command(actions, "list", _list, "list jobs, newest first")
    results = add_command(actions, "results", _results, "print a job's results; exits with 1 if any item has none")
    for action in (
        results,
        add_command(actions, "watch", _watch, "show a job's progress; exits with 0 only if it succeeds"),
        add_command(actions, "cancel", _cancel, "cancel a job"),
        add_command(actions, "delete", _delete, "delete a job and its results"),
    ):
        action.add_argument("id")
    results.add_argument("index", nargs="?", type=int, help="one item's position, from 0")
    add_output(results)


def _show(jobs: Sequence[Mapping[str, Any]], document: Any, options: argparse.Namespace) -> None:
    from tensorops.service.cli.display import print_json, print_table

    if options.json:
        print_json(document)
        return
    counts = ("done", "failed", "total")
    rows = (
        (
            job["id"],
            job["state"],
            *(job["progress"][count] for count in counts),
            job["created_at"],
            job.get("reason") or "",
        )
        for job in jobs
    )
    print_table(["ID", "STATE", *map(str.upper, counts), "CREATED", "REASON"], rows)


def _submit(options: argparse.Namespace) -> int:
    from tensorops.schemas.errors import InvalidRequest
    from tensorops.service.cli.display import print_json
    from tensorops.service.cli.files import read_json

    document = read_json(options.file)
    items = document["items"] if type(document) is dict and document.keys() == {"items"} else document
    if type(items) is not list or not all(type(item) is dict for item in items):
        raise InvalidRequest('the file must hold {"items": [...]}, or just the list, and each item must be a map')
    with connected(options) as client:
        job = client.submit_job(items, idempotency_key=options.idempotency_key)
        if options.watch:
            print(f"submitted {job['id']}", file=sys.stderr)
            return _follow(client, job["id"], options)
    print_json(job) if options.json else print(job["id"])
    return 0


def _watch(options: argparse.Namespace) -> int:
    with connected(options) as client:
        return _follow(client, options.id, options)


def _follow(client: "Client", job_id: str, options: argparse.Namespace) -> int:
    from tensorops.service.cli.display import printable, progress_bar

    said = None
    with progress_bar(printable(job_id)) as update:
        while (job := client.get_job(job_id, wait=0.25))["finished_at"] is None:
            update(job["progress"]["fraction"], 1)
            if job.get("reason") not in (None, said):
                said = job["reason"]
                print(f"tensorops: {printable(said)}", file=sys.stderr)
    _show([job], job, options)
    return int(job["state"] != "succeeded")


def _list(options: argparse.Namespace) -> None:
    with connected(options) as client:
        jobs = client.list_jobs()
    _show(jobs, {"jobs": jobs}, options)


def _results(options: argparse.Namespace) -> int:
    from tensorops.schemas.errors import TensorOpsError
    from tensorops.service.cli.display import as_reply, print_json, printable

    with connected(options) as client:
        if options.index is not None:
            deliver(client.get_job_result(options.id, options.index), options)
            return 0
        results = client.list_job_results(options.id)
    failures = {index: result for index, result in enumerate(results) if isinstance(result, TensorOpsError)}
    if options.json and not options.output:
        entries = [
            {"error": result.to_problem()} if isinstance(result, TensorOpsError) else as_reply(result)
            for result in results
        ]
        print_json({"results": [{"index": index, **entry} for index, entry in enumerate(entries)]})
    else:
        succeeded = {index: result for index, result in enumerate(results) if isinstance(result, dict)}
        deliver(
            {f"{index}.{name}": out for index, outputs in succeeded.items() for name, out in outputs.items()}, options
        )
    for index, error in failures.items():
        print(f"tensorops: item {index}: {error.code}: {printable(error.detail)}", file=sys.stderr)
    return int(bool(failures))


def _cancel(options: argparse.Namespace) -> None:
    with connected(options) as client:
        job = client.cancel_job(options.id)
    _show([job], job, options)


def _delete(options: argparse.Namespace) -> None:
    with connected(options) as client:
        client.delete_job(options.id)

"""`tensorops jobs`."""

import argparse
import sys

from tensorops.client import Client
from tensorops.schemas.errors import InvalidRequest, TensorOpsError
from tensorops.service.cli.connection import with_client
from tensorops.service.cli.display import Table, as_reply, print_json, printable, progress_bar
from tensorops.service.cli.files import deliver, read_json

_JOBS = Table(
    "jobs",
    ["id", "state", "done", "failed", "total", "created", "reason"],
    lambda job: {**job, **job["progress"], "created": job["created_at"]},
)


def submit(options: argparse.Namespace) -> int:
    document = read_json(options.file)
    items = document["items"] if type(document) is dict and document.keys() == {"items"} else document
    if type(items) is not list or not all(type(item) is dict for item in items):
        raise InvalidRequest('the file must hold {"items": [...]}, or just the list, and each item must be a map')
    job = with_client(options.url, lambda client: client.submit_job(items, idempotency_key=options.idempotency_key))
    if options.watch:
        print(f"submitted {job['id']}", file=sys.stderr)
        return with_client(options.url, lambda client: _follow(client, job["id"], options))
    print_json(job) if options.json else print(job["id"])
    return 0


def watch(options: argparse.Namespace) -> int:
    return with_client(options.url, lambda client: _follow(client, options.id, options))


def _follow(client: Client, job_id: str, options: argparse.Namespace) -> int:
    last_reason = None
    with progress_bar(printable(job_id)) as update:
        while (job := client.get_job(job_id, wait=0.25))["finished_at"] is None:
            update(job["progress"]["fraction"], 1)
            if job.get("reason") not in (None, last_reason):
                last_reason = job["reason"]
                print(f"tensorops: {printable(last_reason)}", file=sys.stderr)
    _JOBS.print(job, as_json=options.json)
    return int(job["state"] != "succeeded")


def list_jobs(options: argparse.Namespace) -> None:
    _JOBS.print(with_client(options.url, Client.list_jobs), as_json=options.json)


def results(options: argparse.Namespace) -> int:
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


def cancel(options: argparse.Namespace) -> None:
    _JOBS.print(with_client(options.url, lambda client: client.cancel_job(options.id)), as_json=options.json)


def delete(options: argparse.Namespace) -> None:
    with_client(options.url, lambda client: client.delete_job(options.id))

"""`tensorops call`, `eval` and `ops`."""

import argparse
from collections.abc import Mapping
from typing import Any

from tensorops.schemas.errors import InvalidRequest
from tensorops.service.cli.connection import with_client
from tensorops.service.cli.display import print_json, print_table
from tensorops.service.cli.files import deliver, read_attrs, read_operands


def call(options: argparse.Namespace) -> None:
    inputs, attrs = read_operands(options.operands, options), read_attrs(options.attr)
    if options.url:
        outputs = with_client(options.url, lambda client: client.run_op(options.op, inputs, attrs, seed=options.seed))
    else:
        from tensorops.ops.local import run_op

        outputs = run_op(options.op, inputs, attrs, options.seed)
    deliver(outputs, options)


def evaluate(options: argparse.Namespace) -> None:
    inputs = read_operands(options.inputs, options) or {}
    if not isinstance(inputs, dict):
        raise InvalidRequest("name each input, as in x=x.npy")
    if options.url:
        outputs = with_client(options.url, lambda client: client.run(inputs, expr=options.expr, seed=options.seed))
    else:
        from tensorops.ops.local import run_expr

        outputs = run_expr(options.expr, inputs, options.seed)
    deliver(outputs, options)


def list_ops(options: argparse.Namespace) -> None:
    from tensorops.ops import catalogue, descriptions

    name = options.name
    is_listing = name in (None, *(op.dialect for op in catalogue.OPS.values()))
    entries: list[Any]
    if options.url:
        entries = with_client(options.url, lambda client: client.list_ops() if is_listing else [client.get_op(name)])
    else:
        ops = catalogue.OPS.values() if is_listing else [catalogue.find(name)]
        entries = [descriptions.describe(op) for op in ops]
    if is_listing:
        entries = [entry for entry in entries if name in (None, entry["name"].partition(".")[0])]
        rows = [(entry["name"], entry["summary"].partition(". ")[0].rstrip(".")) for entry in entries]
        print_json({"ops": entries}) if options.json else print_table(["OP", "SUMMARY"], rows)
    else:
        (print_json if options.json else _print_entry)(entries[0])


def _print_entry(entry: Mapping[str, Any]) -> None:
    rows = [(f"operand {each['name']}{'?' * each['optional']}", " ".join(each["dtypes"])) for each in entry["operands"]]
    for each in entry["attrs"]:
        default = "" if each["required"] else f" (default: {each['default']})"
        rows.append((f"attr {each['name']}", each["type"] + default))
    rows += [("dtypes", entry["dtypes"]), ("shapes", entry["shape_rule"]), *(("note", note) for note in entry["notes"])]
    print_table([entry["name"], entry["summary"]], [*rows, ("evidence", entry["evidence"])])

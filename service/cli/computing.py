"""`tensorops call`, `eval` and `ops`."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorops.service.cli.connecting import add_command, connected

TENSORS = (
    "A tensor is a .npy, .npz, safetensors, JSON or CSV file; FILE:NAME picks one of several, and FILE:DTYPE gives "
    "a CSV or JSON file its dtype. It may also be a literal, such as 0.5 or '[1, 2]', or with --url, ref:NAME."
)


def add_to(commands: Any) -> None:
    call = add_command(commands, "call", _call, "run one op", in_process=True, epilog=TENSORS)
    call.add_argument("op", help="such as add or tosa.select")
    call.add_argument("operands", nargs="*", metavar="TENSOR", help="in order, or all as NAME=TENSOR")
    call.add_argument("-a", "--attr", action="append", default=[], metavar="NAME=VALUE", help="such as axis=0")
    add_csv_format(call)
    add_output(call)

    evaluate = add_command(commands, "eval", _evaluate, "compute an expression", in_process=True, epilog=TENSORS)
    evaluate.add_argument("expr", help="such as 'where(x > 0, x, 0)'")
    evaluate.add_argument("inputs", nargs="*", metavar="NAME=TENSOR")
    add_csv_format(evaluate)
    add_output(evaluate)

    ops = add_command(commands, "ops", _ops, "list the ops, or describe one", in_process=True)
    ops.add_argument("name", nargs="?", help="an op, or a dialect to list")


def add_csv_format(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "CSV files", "Each is worked out from the file, unless that could mean two things."
    )
    group.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether the first row is a header")
    group.add_argument("--delimiter", type=_delimiter, metavar="CHAR", help="such as , or ';' or ' ' or tab")
    group.add_argument(
        "--decimal", choices=[".", ","], metavar="CHAR", help="the decimal mark, . or ,; digits may then be in groups"
    )


def _delimiter(text: str) -> str:
    mark = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(mark) != 1 or mark.isalnum() or mark in '"+-.\r\n':
        raise argparse.ArgumentTypeError("expected tab, or one character that is not a quote or part of a number")
    return mark


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write .npy, .npz, .safetensors, .json or .csv"
    )


def deliver(outputs: Mapping[str, Any], options: argparse.Namespace) -> None:
    from tensorops.service.cli import display, files

    if options.output:
        files.write_outputs(options.output, outputs)
    if options.json or not options.output:
        display.print_outputs(outputs, as_json=options.json)


def _call(options: argparse.Namespace) -> None:
    from tensorops.service.cli import files

    inputs, attrs = files.read_operands(options.operands, options), files.read_attrs(options.attr)
    if options.url:
        with connected(options) as client:
            outputs = client.run_op(options.op, inputs, attrs)
    else:
        from tensorops.ops.local import run_op

        outputs = run_op(options.op, inputs, attrs)
    deliver(outputs, options)


def _evaluate(options: argparse.Namespace) -> None:
    from tensorops.schemas.errors import InvalidRequest
    from tensorops.service.cli import files

    inputs = files.read_operands(options.inputs, options) or {}
    if not isinstance(inputs, dict):
        raise InvalidRequest("name each input, as in x=x.npy")
    if options.url:
        with connected(options) as client:
            outputs = client.run(inputs, expr=options.expr)
    else:
        from tensorops.ops.local import run_expr

        outputs = run_expr(options.expr, inputs)
    deliver(outputs, options)


def _ops(options: argparse.Namespace) -> None:
    from tensorops.ops import catalogue
    from tensorops.service.cli.display import print_json, print_table

    is_listing = options.name in (None, *(op.dialect for op in catalogue.OPS.values()))
    if options.url:
        with connected(options) as client:
            entries = client.list_ops() if is_listing else [client.get_op(options.name)]
    else:
        ops = catalogue.OPS.values() if is_listing else [catalogue.find(options.name)]
        entries = [catalogue.describe(op).model_dump(mode="json") for op in ops]
    if is_listing:
        entries = [entry for entry in entries if options.name in (None, entry["name"].partition(".")[0])]
    if options.json:
        print_json({"ops": entries} if is_listing else entries[0])
    elif is_listing:
        print_table(
            ["OP", "SUMMARY"], ((entry["name"], entry["summary"].partition(". ")[0].rstrip(".")) for entry in entries)
        )
    else:
        _print_entry(entries[0])


def _print_entry(entry: Mapping[str, Any]) -> None:
    from tensorops.service.cli.display import print_table

    rows = [(f"operand {each['name']}{'?' * each['optional']}", " ".join(each["dtypes"])) for each in entry["operands"]]
    for each in entry["attrs"]:
        rows.append(
            (f"attr {each['name']}", each["type"] + ("" if each["required"] else f" (default: {each['default']})"))
        )
    rows += [("dtypes", entry["dtypes"]), ("shapes", entry["shape_rule"]), *(("note", note) for note in entry["notes"])]
    print_table([entry["name"], entry["summary"]], [*rows, ("evidence", entry["evidence"])])

"""`tensorops compare` and `translate`."""

import argparse
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from tensorops.service.cli.computing import TENSORS, add_csv_format
from tensorops.service.cli.connecting import add_command, connected

_DESCRIPTION = re.compile(r"(?P<name>\w+=)?(?P<dtype>[A-Za-z]\w*)\[(?P<sizes>[0-9, ]*)\]")
_OPERANDS = f"{TENSORS} A dtype and a shape, such as 'float32[2,3]', stand for a tensor without data."


def add_to(commands: Any) -> None:
    gate = "Exits with 0 if all agree, or with --observed if that passes; and else with 1."
    summary = "run an op in every dialect, and show how the results part"
    compare = add_command(commands, "compare", _compare, summary, in_process=True, epilog=f"{_OPERANDS} {gate}")
    _add_call(compare, "such as where or tosa.add; or an expression, whose tensors are then named")
    compare.add_argument("--ops", metavar="A,B", help="only these ops or dialects, such as tflite.select,onnx")
    compare.add_argument("--observed", metavar="TENSOR", help="a device's result, to judge against the op's")
    compare.add_argument("--ulps", type=int, help="how many units of last place it may be off")
    compare.add_argument("--atol", type=float, help="or by how much, absolutely")
    compare.add_argument("--rtol", type=float, help="and relatively")

    gate = "Exits with 0 if there is an equivalent graph, and else with 1."
    summary = "rewrite a select, a search for coordinates or an add in another dialect"
    translate = add_command(commands, "translate", _translate, summary, in_process=True, epilog=f"{_OPERANDS} {gate}")
    _add_call(translate, "such as tflite.select")
    translate.add_argument("--to", required=True, metavar="DIALECT", help="numpy, onnx, tosa, tflite, nd4j or popxl")


def _add_call(parser: argparse.ArgumentParser, op_help: str) -> None:
    parser.add_argument("op", help=op_help)
    parser.add_argument("operands", nargs="+", metavar="TENSOR", help="in order, or all as NAME=TENSOR")
    parser.add_argument("-a", "--attr", action="append", default=[], metavar="NAME=VALUE", help="such as axis=0")
    add_csv_format(parser)


def _call_in(options: argparse.Namespace) -> dict[str, Any]:
    from tensorops.service.cli import files

    def spelled_out(argument: str) -> str:
        found = _DESCRIPTION.fullmatch(argument)
        return (
            f'{found["name"] or ""}{{"dtype": "{found["dtype"]}", "shape": [{found["sizes"]}]}}' if found else argument
        )

    inputs = files.read_operands([spelled_out(argument) for argument in options.operands], options)
    return {"inputs": inputs, "attrs": files.read_attrs(options.attr)}


def _in_process(fields: Mapping[str, Any]) -> dict[str, Any]:
    from tensorops.ops.comparing.comparison import Comparison
    from tensorops.ops.comparing.translation import translate
    from tensorops.ops.engine import Engine
    from tensorops.ops.settings import EngineSettings
    from tensorops.schemas.comparing import CompareRequest, TranslateRequest
    from tensorops.schemas.inputs import read_input
    from tensorops.schemas.messages import validate
    from tensorops.schemas.python import as_operand, as_operands

    engine = Engine(EngineSettings())
    read = partial(read_input, limits=engine.limits, need_data=False)
    body = {name: as_operands(value) if name == "inputs" else as_operand(value) for name, value in fields.items()}
    if "to" in body:
        return translate(engine, validate(TranslateRequest, body), read)
    comparison = Comparison(engine, validate(CompareRequest, body), read)
    comparison.prepare()
    return comparison.run()


def _compare(options: argparse.Namespace) -> int:
    from tensorops.service.cli import display, files

    tolerance = {name: value for name in ("ulps", "atol", "rtol") if (value := getattr(options, name)) is not None}
    fields = {
        "op" if re.fullmatch(r"[\w.@]+", options.op) else "expr": options.op,
        **_call_in(options),
        "ops": options.ops and options.ops.split(","),
        "observed": None if options.observed is None else files.read_tensor(options.observed, options),
        "tolerance": tolerance or None,
    }
    if options.url:
        with connected(options) as client:
            reply = client.compare(**fields)
    else:
        reply = _in_process(fields)
    (display.print_json if options.json else _print_comparison)(reply)
    return int(not (reply["observed"]["passes"] if "observed" in reply else reply["agree"]))


def _print_comparison(reply: Mapping[str, Any]) -> None:
    from tensorops.service.cli.display import print_table, printable

    differences = {difference["op"]: difference for difference in reply["differences"]}
    rows = []
    for name, result in reply["results"].items():
        if "error" in result:
            rows.append((name, "refuses", result["error"]["code"]))
            continue
        agreeing = "baseline" if name == reply["baseline"] else "same"
        verdict = _figures(differences[name]) if name in differences else agreeing
        rows.append((name, "; ".join(map(_brief, result["outputs"])), verdict))
    print_table(["OP", "RESULT", "VERDICT"], rows)

    lines = [difference["rule"] for difference in reply["differences"]]
    lines += [
        f"{each['op']}{'' if each['certain'] else ', for some values'}: {each['note']}" for each in reply["departures"]
    ]
    if observed := reply.get("observed"):
        failed = [each for each in observed["differences"] if each["against"] == reply["baseline"]]
        lines += [f"observed fails: {_figures(each)}. {each['rule']}" for each in failed]
        lines.append(f"observed matches {', '.join(observed['matches']) or 'no dialect'}")
    print("", *map(printable, lines or ["All agree."]), sep="\n")


def _brief(tensor: Mapping[str, Any]) -> str:
    described = f"{tensor['dtype']} {tensor['shape']}".replace("None", "?")
    return f"{described} {tensor['data'].tolist()}" if "data" in tensor and 0 < tensor["data"].size <= 8 else described


def _figures(difference: Mapping[str, Any]) -> str:
    if difference["kind"] != "values":
        return f"another {difference['kind']}"
    distance = f"by up to {difference['max_ulps']:,} ulps" if "max_ulps" in difference else "a NaN among them"
    return f"{difference['count']:,} differing, first at {difference['first_index']}, {distance}"


def _translate(options: argparse.Namespace) -> None:
    import json

    from tensorops.service.cli import display

    fields = {"op": options.op, "to": options.to, **_call_in(options)}
    if options.url:
        with connected(options) as client:
            graph = client.translate(**fields)
    else:
        graph = _in_process(fields)
    if options.json:
        display.print_json(graph)
        return
    for node in graph["nodes"]:
        arguments = [given if isinstance(given, str) else json.dumps(given) for given in node["inputs"]]
        arguments += [f"{name}={json.dumps(value)}" for name, value in node.get("attrs", {}).items()]
        print(f"{node['name']} = {node['op']}({', '.join(arguments)})")

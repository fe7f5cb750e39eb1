"""`tensorops compare` and `translate`."""

import argparse
import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from tensorops.schemas.comparing import CompareRequest, TranslateRequest
from tensorops.schemas.inputs import read_input
from tensorops.schemas.messages import validate
from tensorops.schemas.python import as_operand, as_operands
from tensorops.service.cli.connection import with_client
from tensorops.service.cli.display import print_json, print_table, printable
from tensorops.service.cli.files import read_attrs, read_operands, read_tensor

_DESCRIPTION = re.compile(r"\A(\w+=)?([A-Za-z]\w*)(\[[0-9, ]*\])\Z")  # such as x=float32[2,3]


def _inputs_and_attrs(options: argparse.Namespace) -> dict[str, Any]:
    operands = [_DESCRIPTION.sub(r'\1{"dtype": "\2", "shape": \3}', operand) for operand in options.operands]
    return {"inputs": read_operands(operands, options), "attrs": read_attrs(options.attr)}


def _request(url: str | None, fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Translates if the fields have `to`, and else compares: at the service if there is a URL, or else in process."""
    if url:
        return with_client(url, lambda client: (client.translate if "to" in fields else client.compare)(**fields))

    from tensorops.ops.comparing import comparison, translation
    from tensorops.ops.engine import Engine
    from tensorops.ops.settings import EngineSettings

    engine = Engine(EngineSettings())
    read = partial(read_input, limits=engine.limits, need_data=False)
    body = {name: as_operands(value) if name == "inputs" else as_operand(value) for name, value in fields.items()}
    if "to" in body:
        return translation.translate(engine, validate(TranslateRequest, body), read)
    compared = comparison.Comparison(engine, validate(CompareRequest, body), read)
    compared.prepare()
    return compared.run()


def tolerance_of(options: argparse.Namespace) -> dict[str, float] | None:
    return {name: value for name in ("ulps", "atol", "rtol") if (value := getattr(options, name)) is not None} or None


def compare(options: argparse.Namespace) -> int:
    fields = {
        "op" if re.fullmatch(r"[\w.@]+", options.op) else "expr": options.op,
        **_inputs_and_attrs(options),
        "ops": options.ops and options.ops.split(","),
        "observed": None if options.observed is None else read_tensor(options.observed, options),
        "tolerance": tolerance_of(options),
    }
    reply = _request(options.url, fields)
    (print_json if options.json else _print_comparison)(reply)
    return int(not (reply["observed"]["passes"] if "observed" in reply else reply["agree"]))


def _print_comparison(reply: Mapping[str, Any]) -> None:
    differences = {difference["op"]: difference for difference in reply["differences"]}
    rows = []
    for name, result in reply["results"].items():
        if "error" in result:
            rows.append((name, "refuses", result["error"]["code"]))
            continue
        agreeing = "baseline" if name == reply["baseline"] else "same"
        verdict = _describe_difference(differences[name]) if name in differences else agreeing
        rows.append((name, "; ".join(map(_describe_tensor, result["outputs"])), verdict))
    rows += [(name, f"has no form of {', '.join(ops)}", "not compared") for name, ops in reply["lacking"].items()]
    print_table(["OP", "RESULT", "VERDICT"], rows)

    lines = [difference["rule"] for difference in reply["differences"]]
    lines += [
        f"{each['op']}{'' if each['certain'] else ', for some values'}: {each['note']}" for each in reply["departures"]
    ]
    if observed := reply.get("observed"):
        failed = [each for each in observed["differences"] if each["against"] == reply["baseline"]]
        lines += [f"observed fails: {_describe_difference(each)}. {each['rule']}" for each in failed]
        lines.append(f"observed matches {', '.join(observed['matches']) or 'no dialect'}")
    print(
        "", *map(printable, lines or ["All that were compared agree." if reply["lacking"] else "All agree."]), sep="\n"
    )


def _describe_tensor(tensor: Mapping[str, Any]) -> str:
    described = f"{tensor['dtype']} {tensor['shape']}".replace("None", "?")
    return f"{described} {tensor['data'].tolist()}" if "data" in tensor and 0 < tensor["data"].size <= 8 else described


def _describe_difference(difference: Mapping[str, Any]) -> str:
    if difference["kind"] != "values":
        return f"another {difference['kind']}"
    distance = f"by up to {difference['max_ulps']:,} ulps" if "max_ulps" in difference else "a NaN among them"
    return f"{difference['count']:,} differing, first at {difference['first_index']}, {distance}"


def translate(options: argparse.Namespace) -> None:
    graph = _request(options.url, {"op": options.op, "to": options.to, **_inputs_and_attrs(options)})
    if options.json:
        print_json(graph)
        return
    for node in graph["nodes"]:
        arguments = [given if isinstance(given, str) else json.dumps(given) for given in node["inputs"]]
        arguments += [f"{name}={json.dumps(value)}" for name, value in node.get("attrs", {}).items()]
        print(f"{node['name']} = {node['op']}({', '.join(arguments)})")

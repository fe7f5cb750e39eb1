"""The commands and their flags. Each names its handler as `module:function`, so `--help` imports none of them."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorops

_TENSORS = (
    "A tensor is a .npy, .npz, safetensors, JSON or CSV file; FILE:NAME picks one of several, and FILE:DTYPE gives "
    "a CSV or JSON file its dtype. It may also be a literal, such as 0.5 or '[1, 2]', or with --url, ref:NAME."
)
_DESCRIPTIONS = "A dtype and a shape, such as 'float32[2,3]', stand for a tensor without data."
_DIFF = (
    "A .npz or safetensors file gives tensors by name. A .npy file gives the tensor that it is named after, or that "
    "NAME=FILE names, or else the next input or output. Exits with 0 if the two agree, 1 if they differ, and 2 if "
    "they cannot be compared."
)
_MAP = (
    "PATTERN and TEMPLATE are paths on the server, under an --allow-root; a relative one starts from the first root. "
    "Another input may be such a path too, as in mask=uri:masks/{stem}.npy."
)
_SETTINGS = "Every flag is also a variable, such as TENSOROPS_PORT. docs/operating.md lists the other settings."
_PATCHES = {"set": "replace part of a tensor", "add": "add into part of a tensor", "append": "add rows at the end"}
_OPERANDS = "in order, or all as NAME=TENSOR"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.commands: dict[str, _Parser] = {}
        # argparse has no public setting for this, and by default takes `-inf` and `-1e3` for flags.
        self._negative_number_matcher = re.compile(r"-(inf|\.?[0-9])", re.IGNORECASE)

    def add_commands(self, noun: str) -> Any:
        commands = self.add_subparsers(title=f"{noun}s", metavar=noun.upper(), required=True)
        self.commands = commands.choices
        return commands

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        """Flags may stand between tensors. `parse_intermixed_args` allows that, but handles no subcommand or `--`."""
        if words and words[0] in self.commands:
            return self.commands[words[0]].parse(words[1:])
        return self.parse_args(words) if self.commands or "--" in words else self.parse_intermixed_args(words)


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="tensorops", description="Exact, fast tensor ops, in process or over HTTP.")
    parser.add_argument("--version", action="version", version=f"tensorops {tensorops.__version__}")
    commands = parser.add_commands("command")
    for add in (_add_serving, _add_keys, _add_computing, _add_comparing, _add_tensors, _add_programs, _add_jobs):
        add(commands)
    return parser.parse(words)


def _add_serving(commands: Any) -> None:
    shared = {"epilog": _SETTINGS, "argument_default": argparse.SUPPRESS}
    serve = commands.add_parser("serve", help="start the service", **shared)
    serve.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", help="the port to listen on (default: 8000)")
    serve.add_argument("--uds", metavar="PATH", help="listen on a Unix socket instead")
    serve.add_argument("--workers", metavar="N", help="server processes, which share the cores (default: 1)")
    serve.add_argument("--keys-file", metavar="FILE", help="take the keys that `tensorops keys` keeps there")
    serve.add_argument("--no-auth", action="store_true", help="start with no keys, wherever it listens")
    serve.add_argument("--ssl-certfile", metavar="PATH", help="serve TLS with this certificate chain")
    serve.add_argument("--ssl-keyfile", metavar="PATH", help="the certificate's private key")
    serve.add_argument("--ssl-ca-certs", metavar="PATH", help="require client certificates signed by these")
    serve.set_defaults(handler="serving:serve")

    worker = commands.add_parser("worker", help="run jobs from a queue", **shared)
    worker.set_defaults(handler="serving:work")
    for each in (serve, worker):
        each.add_argument("--allow-root", action="append", metavar="PATH_OR_URL", help="where jobs may read and write")
        each.add_argument("--shared-store", action="store_true", help="keep programs and tensors in the next two")
        each.add_argument("--dask-scheduler", metavar="ADDRESS", help="run large items' chunks on a Dask cluster")

    backup = commands.add_parser(
        "backup", help="copy a data folder as of one moment, also while it is served", **shared
    )
    backup.add_argument(
        "folder", type=Path, metavar="FOLDER", help="a new or empty folder, which becomes a data folder"
    )
    backup.set_defaults(handler="folders:backup")
    verify = commands.add_parser("verify", help="check all that a data folder holds against its checksums", **shared)
    verify.set_defaults(handler="folders:verify")
    share = commands.add_parser("share", help="copy a data folder's programs and tensors into a shared store", **shared)
    share.set_defaults(handler="folders:share")
    for each in (backup, verify):
        each.add_argument("--folder-only", action="store_true", help="leave out what lies outside the data folder")
    for each in (serve, worker, backup, verify, share):
        each.add_argument("--database-url", metavar="URL", help="PostgreSQL, for the job queue and a shared store")
        each.add_argument("--object-store", metavar="PATH_OR_URL", help="for jobs' data and a shared store's files")
        each.add_argument("--data-dir", metavar="PATH", help="where state is kept (default: ~/.local/share/tensorops)")
        each.add_argument("--settings", metavar="FILE", help="read TENSOROPS_NAME=value lines; variables come first")

    warm = commands.add_parser("warm", help="compile the common kernels now, so that the next start is quick")
    warm.set_defaults(handler="serving:warm")

    selftest = commands.add_parser("selftest", help="check that this machine gives the same bits as every other")
    selftest.add_argument("--full", action="store_true", help="check all the recorded calls, and not only a few")
    selftest.set_defaults(handler="selftest:run")


def _add_keys(commands: Any) -> None:
    actions = commands.add_parser("keys", help="add, list and remove keys, and limit namespaces").add_commands("action")
    add = actions.add_parser("add", help="make a key, and print it")
    add.add_argument("name")
    add.add_argument("--namespace", required=True, help="whose tensors, programs and jobs it sees")
    add.add_argument("--role", choices=["read", "write"], default="write", help="(default: write)")
    remove = actions.add_parser("remove", help="revoke a key; what its namespace has stored stays")
    remove.add_argument("name")
    listing = actions.add_parser("list", help="list the keys' names, with their namespaces and limits")
    listing.add_argument("--json", action="store_true", help="print JSON")
    limit = actions.add_parser("limit", help="set what a namespace may use; what is not given stays as it is")
    limit.add_argument("namespace")
    limit.add_argument("--max-bytes", type=int, metavar="N", help="its quota for resident tensors and programs")
    limit.add_argument("--share", type=float, help="its weight in the queues and the memory budget (default: 1)")
    roots = limit.add_mutually_exclusive_group()
    meaning = "where its jobs may read and write; only `default` has the service's roots otherwise"
    roots.add_argument("--allow-root", type=_path, action="append", metavar="PATH_OR_URL", help=meaning)
    roots.add_argument("--no-root", action="store_true", help="let its jobs use no uri")
    limit.add_argument("--reset", action="store_true", help="first drop its earlier limits")
    default = os.environ.get("TENSOROPS_KEYS_FILE")
    for action, name in ((add, "add"), (remove, "remove"), (listing, "list_keys"), (limit, "limit")):
        action.add_argument(
            "--keys-file", type=lambda text: Path(_path(text)), metavar="FILE", default=default, required=not default
        )
        action.set_defaults(handler=f"keys:{name}")


def _add_computing(commands: Any) -> None:
    call = _command(commands, "call", "computing:call", "run one op", _TENSORS, local=True)
    _add_op_call(call, "such as add or tosa.select", nargs="*")

    evaluate = _command(commands, "eval", "computing:evaluate", "compute an expression", _TENSORS, local=True)
    evaluate.add_argument("expr", help="such as 'where(x > 0, x, 0)'")
    evaluate.add_argument("inputs", nargs="*", metavar="NAME=TENSOR")
    _add_output(call, evaluate)
    _add_seed(call, evaluate)

    ops = _command(commands, "ops", "computing:list_ops", "list the ops, or describe one", local=True)
    ops.add_argument("name", nargs="?", help="an op, or a dialect to list")


def _add_comparing(commands: Any) -> None:
    summary = "run an op in every dialect, and show how the results differ"
    epilog = f"{_TENSORS} {_DESCRIPTIONS} Exits with 0 if all agree, or with --observed if that passes; else with 1."
    compare = _command(commands, "compare", "comparing:compare", summary, epilog, local=True)
    _add_op_call(compare, "such as where or tosa.add; or an expression, whose tensors are then named")
    compare.add_argument("--ops", metavar="A,B", help="only these ops or dialects, such as tflite.select,onnx")
    compare.add_argument("--observed", metavar="TENSOR", help="a device's result, to check against the op's")

    summary = "find the layers where a model parts from another, such as its int8 twin, or from a device's dump"
    diff = commands.add_parser("diff", help=summary, description=f"{summary.capitalize()}.", epilog=_DIFF)
    diff.set_defaults(handler="diffing:diff", failure=2)
    diff.add_argument("model", type=Path, metavar="MODEL", help="a .tflite, .tosa or .onnx file, or a JSON definition")
    diff.add_argument("other", type=Path, nargs="?", metavar="OTHER", help="another model, such as its int8 twin")
    for flag, meaning in (("--input", "the inputs"), ("--observed", "a device's values for any of MODEL's tensors")):
        diff.add_argument(flag, nargs="+", action="extend", default=[], metavar="FILE", help=meaning)
    meaning = "in place of --input: files that each hold a sample, or a batch of them"
    diff.add_argument("--samples", nargs="+", action="extend", default=[], metavar="GLOB", help=meaning)
    diff.add_argument("--min-sqnr", type=float, metavar="DB", help="agree if each output has this ratio or more")
    diff.add_argument("--signature", metavar="KEY", help="which signature to run, of each TFLite model")
    diff.add_argument("--other-signature", metavar="KEY", help="OTHER's, if that is another")
    diff.add_argument("--all", action="store_true", help="also list the nodes that have no counterpart")
    diff.add_argument("--json", action="store_true", help="print JSON, as the service would answer")
    _add_seed(diff)
    for each in (compare, diff):
        each.add_argument("--ulps", type=int, help="the tolerance, in units in the last place")
        each.add_argument("--atol", type=float, help="the absolute tolerance")
        each.add_argument("--rtol", type=float, help="the relative tolerance")

    summary = "rewrite a select, a search for coordinates or an add in another dialect"
    epilog = f"{_TENSORS} {_DESCRIPTIONS} Exits with 0 if there is an equivalent graph, and else with 1."
    translate = _command(commands, "translate", "comparing:translate", summary, epilog, local=True)
    _add_op_call(translate, "such as tflite.select")
    translate.add_argument("--to", required=True, metavar="DIALECT", help="numpy, onnx, tosa, tflite, nd4j or popxl")


def _add_tensors(commands: Any) -> None:
    group = commands.add_parser("tensors", help="put, get, change, list and delete resident tensors")
    actions = group.add_commands("action")
    _add_prefix(_command(actions, "list", "stored:list_tensors", "list resident tensors"))
    put = _command(actions, "put", "stored:put_tensor", "keep a tensor under a name", _TENSORS)
    get = _command(actions, "get", "stored:get_tensor", "fetch a resident tensor")
    swap = _command(actions, "swap", "stored:swap_tensor", "replace a tensor and fetch its old value", _TENSORS)
    for action in (put, get, swap, _command(actions, "delete", "stored:delete_tensor", "delete a resident tensor")):
        action.add_argument("name")
    put.add_argument("tensor")
    put.add_argument("--device", help="such as ipu:0")
    put.add_argument("--ttl", type=float, metavar="SECONDS", help="how long to keep it")
    get.add_argument("--slice", help="as in NumPy, such as 1:3,:")
    swap.add_argument("tensor", help="the new value, or a scalar to fill with")
    _add_output(get, swap)
    for kind, summary in _PATCHES.items():
        patch = _command(actions, kind, "stored:patch_tensor", summary, _TENSORS)
        patch.set_defaults(kind=kind, rows=None, slice=None)
        patch.add_argument("name")
        patch.add_argument("tensor")
        if kind != "append":
            part = patch.add_mutually_exclusive_group(required=True)
            part.add_argument("--rows", help="such as 3,17, or a file of them")
            part.add_argument("--slice", help="as in NumPy, such as 1:3,:")


def _add_prefix(listing: argparse.ArgumentParser) -> None:
    listing.add_argument("--prefix", help="only names that start with this")


def _add_programs(commands: Any) -> None:
    group = commands.add_parser("programs", help="put, run, roll back, list and delete stored programs")
    actions = group.add_commands("action")
    _add_prefix(_command(actions, "list", "stored:list_programs", "list stored programs"))
    put = _command(actions, "put", "stored:put_program", "keep a program as a name's next version")
    run = _command(actions, "run", "stored:run_program", "run a stored program", _TENSORS)
    delete = _command(actions, "delete", "stored:delete_program", "delete a stored program, or one of its versions")
    for action in (put, run, delete):
        action.add_argument("name", help="NAME, or NAME@VERSION")
    put.add_argument("--no-activate", dest="activate", action="store_false", help="store it, and leave what is current")
    put.add_argument("--idempotency-key", metavar="KEY", help="so that putting it again makes no second version")
    for action in (put, delete, _add_versions(actions)):
        action.add_argument("--if-version", type=_count, metavar="N", help="only if this version is the current one")
    put.add_argument("file", type=Path, help="an ONNX, TFLite or TOSA model, or a definition in JSON")
    put.add_argument("--signature", metavar="KEY", help="which of a TFLite model's signatures to keep")
    run.add_argument("inputs", nargs="*", metavar="TENSOR", help=_OPERANDS)
    run.add_argument("--tensor", action="append", metavar="NAME", help="give this tensor, an inner one too; repeatable")
    run.add_argument("--all-tensors", action="store_true", help="give every node's result")
    _add_output(run)
    _add_seed(run)
    profile = _command(actions, "profile", "profiling:profile", "print a program's costliest steps", _TENSORS)
    profile.add_argument("name", help="a model's file, which runs in this process; or else NAME, or NAME@VERSION")
    profile.add_argument("inputs", nargs="*", metavar="TENSOR", help=_OPERANDS)
    profile.add_argument("--runs", type=_count, default=5, metavar="N", help="take the median of so many (default: 5)")
    profile.add_argument("--top", type=_count, default=10, metavar="N", help="how many steps to print (default: 10)")
    profile.add_argument("--signature", metavar="KEY", help="which of a TFLite file's signatures to run")


def _add_versions(actions: Any) -> Any:
    """Gives the parser of `activate`."""
    versions = _command(actions, "versions", "stored:list_versions", "list the versions of a program that are kept")
    activate = _command(actions, "activate", "stored:activate_program", "make a version current, once it is warm")
    rollback = _command(actions, "rollback", "stored:roll_back_program", "activate the version that served before")
    for action in (versions, activate, rollback):
        action.add_argument("name")
    activate.add_argument("version", type=_count, nargs="?")
    stats = _command(actions, "stats", "stored:print_program_stats", "print each version's calls and mean times")
    stats.add_argument("name", nargs="?", help="(default: all programs)")
    summary = "store the ONNX and TFLite models of a Triton repository, and name the others"
    _command(actions, "import", "importing:import_repository", summary).add_argument("folder", type=Path)
    return activate


def _add_jobs(commands: Any) -> None:
    group = commands.add_parser("jobs", help="submit, watch, retry and cancel jobs, or run a program over files")
    actions = group.add_commands("action")
    submit = _command(actions, "submit", "jobs:submit", "submit a job, and print its id")
    submit.add_argument("file", type=Path, help='JSON: {"items": [...]}, or just the list')
    for action in (submit, _add_map(actions)):
        action.add_argument("--name", help="a label for the job")
        action.add_argument("--idempotency-key", metavar="KEY", help="so that submitting again makes no second job")
    retry = _command(actions, "retry", "jobs:retry", "run a job's failed items again")
    for action in (submit, retry):
        action.add_argument("--watch", action="store_true", help="then wait for it, as `jobs watch` does")
    _command(actions, "list", "jobs:list_jobs", "list jobs, newest first")
    results = _command(actions, "results", "jobs:results", "print a job's results; exits with 1 if any item has none")
    for action in (
        results,
        retry,
        _command(actions, "watch", "jobs:watch", "show a job's progress; exits with 0 only if it succeeds"),
        _command(actions, "cancel", "jobs:cancel", "cancel a job"),
        _command(actions, "delete", "jobs:delete", "delete a job and its results"),
    ):
        action.add_argument("id")
    results.add_argument("index", nargs="?", type=int, help="one item's position, from 0")
    results.add_argument("--failed", action="store_true", help="list only what failed")
    _add_output(results)


def _add_map(actions: Any) -> Any:
    summary = "run a stored program on each file that matches a pattern; exits with 0 only if all succeed"
    parser = _command(actions, "map", "jobs:map_program", summary, f"{_MAP} {_TENSORS}")
    parser.add_argument("program", metavar="PROGRAM")
    parser.add_argument("pattern", metavar="PATTERN", help="in quotes, such as 'scenes/*.npy'")
    parser.add_argument("inputs", nargs="*", metavar="NAME=TENSOR", help="the program's other inputs")
    meaning = "where each result goes, such as 'out/{stem}.npy', or one table for all.parquet; repeat it for more"
    parser.add_argument("-o", "--output", action="append", default=[], metavar="TEMPLATE", help=meaning)
    parser.add_argument("--input", metavar="NAME", help="the input that takes the files (default: the one left over)")
    meaning = "which array, variable or column of each file or Zarr group; repeat it to stack a table's columns"
    parser.add_argument("--array", action="append", default=[], metavar="NAME", help=meaning)
    parser.add_argument("--mode", choices=["L", "RGB", "RGBA"], help="what to convert each image's colours to")
    meaning = "whether to unpack and mask the inputs as xarray does (default: yes)"
    parser.add_argument("--decode", action=argparse.BooleanOptionalAction, default=True, help=meaning)
    parser.add_argument("--drop-dims", action="store_true", help="ignore the inputs' dimension names and coordinates")
    parser.add_argument("--units", help="what to convert the files' times to, such as 'days since 2000-01-01'")
    parser.add_argument("--dims", metavar="A,B", help="the dimension names of the outputs (default: the inputs')")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--skip-existing", action="store_true", help="skip the files whose outputs are there")
    existing.add_argument("--overwrite", action="store_true", help="replace outputs that are there")
    parser.add_argument("--no-watch", dest="watch", action="store_false", help="print the job's id, and do not wait")
    _add_seed(parser)
    return parser


def _command(commands: Any, name: str, handler: str, summary: str, tensor_help: str = "", local: bool = False) -> Any:
    """A command with `--url` and `--json`, and with the CSV flags if it reads tensors.

    Without a URL, a `local` command works in process, and any other uses the service on loopback.
    """
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = commands.add_parser(name, help=summary, description=description, epilog=tensor_help)
    parser.set_defaults(handler=handler)
    otherwise = "work in this process" if local else "http://127.0.0.1:8000"
    parser.add_argument(
        "--url",
        default=os.environ.get("TENSOROPS_URL") or (None if local else otherwise),
        help=f"the service to use, with the key in TENSOROPS_API_KEY (default: TENSOROPS_URL, or else {otherwise})",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, as the service would answer")
    if tensor_help:
        csv = parser.add_argument_group("CSV files", "Each is detected from the file, unless the file is ambiguous.")
        csv.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether the first row is a header")
        csv.add_argument("--delimiter", type=_delimiter, metavar="CHAR", help="such as , or ';' or ' ' or tab")
        csv.add_argument("--decimal", choices=[".", ","], metavar="CHAR", help=". or ,; digits may then be in groups")
        csv.add_argument("--skip-rows", type=_count, default=0, metavar="N", help="ignore the first N lines")
    return parser


def _add_op_call(parser: argparse.ArgumentParser, op_help: str, nargs: str = "+") -> None:
    parser.add_argument("op", help=op_help)
    parser.add_argument("operands", nargs=nargs, metavar="TENSOR", help=_OPERANDS)
    parser.add_argument("-a", "--attr", action="append", default=[], metavar="NAME=VALUE", help="such as axis=0")


def _add_output(*parsers: argparse.ArgumentParser) -> None:
    for parser in parsers:
        formats = ".npy, .npz, .safetensors, .json or .csv"
        parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=f"write {formats}")


def _add_seed(*parsers: argparse.ArgumentParser) -> None:
    for parser in parsers:
        parser.add_argument("--seed", type=_count, metavar="N", help="fix the random numbers (default: draw a seed)")


def _path(text: str) -> str:
    from tensorops.ops.settings import expand_path

    try:
        return str(expand_path(text))
    except ValueError as reason:
        raise argparse.ArgumentTypeError(reason) from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("expected a whole number, 0 or more")
    return int(text)


def _delimiter(text: str) -> str:
    mark = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(mark) != 1 or mark.isalnum() or mark in '"+-.\r\n':
        raise argparse.ArgumentTypeError("expected tab, or one character that is not a quote or part of a number")
    return mark

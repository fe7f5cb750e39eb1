"""Fuzzes each parser with atheris: `fuzz.py RUNS [TARGET...]`. Only our own errors may come out, and nothing may hang.

An input that fails is saved in the current folder, and `fuzz.py --target TARGET FILE` runs it again.
"""

import atexit
import contextlib
import io
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import atheris
import msgpack
import msgpack_numpy
import numpy as np
from onnx.backend.test.loader import load_model_tests

with (
    atheris.instrument_imports(include=["tensorops"], enable_loader_override=False),
    contextlib.redirect_stderr(io.StringIO()),
):
    from tensorops.ops import catalogue, importers
    from tensorops.ops.diffing import files
    from tensorops.ops.engine import Engine
    from tensorops.ops.graphs.calls import op_call, run_call
    from tensorops.ops.importers import tflite, tosa  # noqa: F401 (loaded late, they would go uninstrumented)
    from tensorops.ops.programs import Program
    from tensorops.ops.settings import EngineSettings
    from tensorops.schemas import inference, mapped, onnx_files
    from tensorops.schemas.codecs import JSON, MSGPACK, joined, json_arrays, npy, safetensors
    from tensorops.schemas.errors import TensorOpsError
    from tensorops.schemas.inputs import read_input
    from tensorops.schemas.messages import validate
    from tensorops.schemas.replies import tensor_document
    from tensorops.schemas.requests import OpItem, OpRequest, RunRequest
    from tensorops.service.cli import spreadsheets
    from tensorops.service.http import multipart
    from tensorops.service.jobs.files.library_arrays import read_content

LIMITS = EngineSettings(backend="reference", max_result_bytes=2**20)
ENGINE = Engine(LIMITS)
X = np.arange(6, dtype=np.int16).reshape(2, 3)
read = partial(read_input, limits=LIMITS)


def answer(document):
    if type(document) is dict and "op" in document:
        request = validate(OpItem, document)
        call = op_call(catalogue.find(request.op), request, read, LIMITS)
    else:
        call = run_call(validate(RunRequest, document), read, LIMITS)
    joined(JSON.encode([tensor_document(name, tensor) for name, tensor, _ in ENGINE.run(call)]))


def in_msgpack(data):
    MSGPACK.text_bytes(data)
    # A long key and a bin in front take the body down the path for large ones.
    padded = b"\x82\xa1p\xc5\x50\x00" + bytes(0x5000) + b"\xa5items\x91" + data
    answer(MSGPACK.decode(data, LIMITS) if len(data) % 2 else MSGPACK.decode(padded, LIMITS).get("items", [0])[0])


def in_json_lists(data):
    """Whatever goes straight into an array, the ordinary decoder must read alike."""
    json_arrays.MIN_BYTES, json_arrays._PIECE = 2, 32
    body = b'{"inputs": [{"data": %s}]}' % data
    extracted = json_arrays.extract(body)
    if extracted and extracted.restore(quick := JSON.decode(extracted.rest, LIMITS)):
        try:
            plain = JSON.decode(body, LIMITS)
        except TensorOpsError as error:
            raise AssertionError("invalid JSON was read") from error
        if type(quick["inputs"]) is list and isinstance(array := quick["inputs"][0].get("data"), np.ndarray):
            expected = np.array(plain["inputs"][0]["data"])
            assert (array.dtype, array.shape, array.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def in_v2(data):
    asked = inference.decode(min(data[0], len(data) - 1) if data else 0, (), data[1:], LIMITS)
    call = op_call(catalogue.find("abs"), OpRequest(inputs=dict(asked.inputs), attrs=asked.attrs), read, LIMITS)
    joined(inference.encode({}, asked, (result[:2] for result in ENGINE.run(call)))[0])


def in_model(data, media_type):
    Program(importers.definition_of(data, {"w": bytes(64)}, LIMITS, media_type), LIMITS).outputs(ENGINE)


def in_onnx(data):
    mapped.SMALL = 8  # so that tensors are cut out of a small file too
    with contextlib.suppress(TensorOpsError):
        onnx_files.external_files(data)
    in_model(data, importers.ONNX)


def small_models(pattern):
    return [file.read_bytes() for file in sorted(Path(__file__).parent.parent.glob(f"cases/models/{pattern}"))]


def onnx_examples():
    with warnings.catch_warnings(action="ignore"):  # They are computed as they load, and some overflow.
        models = [test.model for test in sorted(load_model_tests(kind="node"), key=lambda test: test.name)[::3]]
    return [data for model in models if len(data := model.SerializeToString()) <= 1024]


def examples():
    yield from ({"op": name, **catalogue.example(op)} for name, op in catalogue.OPS.items())
    nodes = [
        {"name": "t", "op": "top_k", "inputs": ["x"], "attrs": {"k": 1}},
        {"name": "s", "op": "add", "inputs": ["t.values", 1]},
    ]
    yield {
        "inputs": {"x": {"dtype": "u8", "shape": [1], "b64": "AQ==", "device": "ipu:0"}},
        "nodes": nodes,
        "outputs": [{"name": "s", "shape": [1]}],
    }
    yield {"inputs": {"x": {"dtype": "int64", "data": ["12", 2.0]}, "y": ["NaN", -0.0, 1e300]}, "expr": "x, y"}


def v2_example():
    head = json.dumps(
        {"inputs": [{"name": "x", "datatype": "INT16", "shape": [2, 3], "parameters": {"binary_data_size": 12}}]}
    )
    return bytes([len(head)]) + head.encode() + X.tobytes()


EXPRESSIONS = [
    "k = 1; a, b = top_k(x, k)\n einsum('ij,ik', a, y[b[:, 0] % 2, :k])",
    "where(x > 0, x + y * -1.5, inf)[::-1, ..., None]",
    "top_k(astype(x, dtype='bf16'), 2, axis=-1).indices << 3",
    "tosa.select(x < 2 <= y, x, 0, version='1.1'), concat([x, y], 1) @ arange(6)",
    "sum(reshape(argwhere(x), (-1, 2)) // 0, axis=[0], keepdims=True) ** 2 % nan",
]
PART = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
FORM = PART % (b"x", joined(npy.encode(X))) + PART % (b"spec", b'{"expr": "x"}') + b"--b--\r\n"

TARGETS = {
    "json": (
        lambda data: answer(JSON.decode(data, LIMITS)),
        lambda: [json.dumps(each).encode() for each in examples()],
    ),
    "json lists": (
        in_json_lists,
        lambda: [json.dumps(each.tolist()).encode() for each in (X, X > 1, X / -7, np.tile(X, (3, 2, 4)))],
    ),
    "msgpack": (
        in_msgpack,
        lambda: [
            *map(msgpack.packb, examples()),
            msgpack.packb({"op": "abs", "inputs": [X]}, default=msgpack_numpy.encode),
        ],
    ),
    "expr": (
        lambda data: answer({"expr": data.decode(errors="replace"), "inputs": {"x": X, "y": X}}),
        lambda: map(str.encode, EXPRESSIONS),
    ),
    "onnx": (in_onnx, onnx_examples),
    "tflite": (partial(in_model, media_type=importers.TFLITE), partial(small_models, "*.tflite")),
    "tosa": (partial(in_model, media_type=importers.TOSA), partial(small_models, "[ds]*.tosa")),
    "npz": (partial(files.filed_in, "x", limits=LIMITS), partial(small_models, "dense*.npz")),
    "npy": (partial(npy.decode, limits=LIMITS), lambda: [joined(npy.encode(X))]),
    "safetensors": (
        partial(safetensors.decode, limits=LIMITS),
        lambda: [joined(safetensors.encode({"a": X, "b": X > 1}))],
    ),
    "v2": (in_v2, lambda: [v2_example()]),
    "multipart": (
        lambda data: answer(multipart.decode("multipart/form-data; boundary=b", read_content, data, LIMITS)),
        lambda: [FORM],
    ),
    "csv": (
        lambda data: spreadsheets.read(data, spreadsheets.Format()),
        lambda: [b'a;b\r\n1,5;"2"\r\nnan;-3e2\r\n', b"1,2\ntrue,4.5\n"],
    ),
}


def fuzz(name, arguments):
    def one(data):
        with contextlib.suppress(TensorOpsError), contextlib.redirect_stderr(io.StringIO()):
            TARGETS[name][0](data)

    warnings.simplefilter("ignore")
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)  # libFuzzer's alarm would kill a Python that is exiting.
    atheris.Setup([sys.argv[0], *arguments], one)
    atheris.Fuzz()


def fuzz_into(log, name, arguments):
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    fuzz(name, arguments)


def main(runs, names):
    """libFuzzer ends its process. Each is forked from this one, since instrumenting the imports takes many seconds."""
    for name in names:
        with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryFile("w+", errors="replace") as log:
            for number, seed in enumerate(seeds := list(TARGETS[name][1]())):
                Path(corpus, str(number)).write_bytes(seed)
            longest = max(1024, *map(len, seeds))
            flags = [f"-atheris_runs={runs // len(names)}", "-seed=1", "-timeout=30", f"-max_len={longest}", corpus]
            (child := multiprocessing.get_context("fork").Process(target=fuzz_into, args=(log, name, flags))).start()
            child.join()
            if child.exitcode:
                log.seek(0)
                sys.exit(f"{name} failed with status {child.exitcode}:\n{log.read()[-4500:]}")
        print(f"{name}: {runs // len(names):,} inputs, no failure", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--target":
        fuzz(sys.argv[2], sys.argv[3:])
    else:
        main(int(sys.argv[1]), sys.argv[2:] or list(TARGETS))

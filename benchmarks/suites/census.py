"""How many files that others have published or exported load, and agree with their own runtime.

Integers and labels must be equal, and floats within 1e-3 by their norm. The peers are onnxruntime without its
optimisations, and LiteRT's reference kernels. A file that its runtime refuses does not count.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness.rows import OURS, Figures, Missing, Row
from benchmarks.harness.run import Run
from benchmarks.harness.workers import Worker
from benchmarks.suites.models import fetched
from tensorops import ops
from tensorops.errors import TensorOpsError
from tensorops.ops.importers import definition_at
from tensorops.schemas.limits import TRUSTED

SOURCES = {
    "tflite-micro": ["micro"],
    "MLPerf Tiny": ["tiny"],
    "MediaPipe": ["mediapipe"],
    "torch": ["gru.onnx", "lstm.onnx", "rnn.onnx", "script.onnx"],
    "skl2onnx and onnxmltools": ["rows", "rows_forest.onnx", "rows_boosted.onnx"],
    "onnxruntime's tools": ["minilm_extended.onnx", "minilm_fused.onnx", "minilm_4bit.onnx", "minilm_4bit_qdq.onnx"],
    "optimum": ["minilm_optimum.onnx", "minilm_optimum_o3.onnx"],
    "speech": ["piper.onnx", "kokoro.onnx"],
}
_TOLERANCE = 1e-3


def measure(run: Run) -> Iterator[Row]:
    for source, names in SOURCES.items():
        if run.wants(source):
            with (figures := Figures(source, "files")).attempt(OURS):
                paths = [fetched(name) / name for name in names]
                _count(figures, [file for path in paths for file in sorted(path.glob("*")) or [path]])
            yield figures.beats("its runtime", by=1)


def _count(figures: Figures, files: list[Path]) -> None:
    peer, runnable = "litert" if files[0].suffix == ".tflite" else "onnxruntime", 0
    for file in files:
        try:
            with Worker(peer, {}) as worker:  # Some files make a runtime abort.
                worker.load(peer, f"benchmarks.libraries.{peer}:answers", file)
                inputs, outputs = worker.result(peer)
        except Missing as reason:
            figures.unsupported[file.name] = str(reason)[:80]
            continue
        runnable += 1
        if fault := _fault(file, inputs, outputs):
            figures.missing[file.name] = fault
    figures.add(OURS, runnable - len(figures.missing))
    figures.add("its runtime", runnable)


def _fault(file: Path, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> str | None:
    try:
        labels, results = definition_at(file, TRUSTED).get("labels", {}), ops.load(file).run(inputs)
    except TensorOpsError as refusal:
        return str(refusal)[:300]
    for (name, result), theirs in zip(results.items(), outputs, strict=False):  # New states follow the outputs.
        ours = np.array(labels[name], object)[result] if theirs.dtype == object else result
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"{name} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
        if ours.dtype.kind != "f" and (count := (ours != theirs).sum()):
            return f"{count} of {ours.size} elements of {name} differ"
        if ours.dtype.kind == "f" and not (gap := np.linalg.norm(ours - theirs)) <= _TOLERANCE * np.linalg.norm(theirs):
            return f"{name} is off by {gap / np.linalg.norm(theirs):.1e} of its norm"
    return None

"""Hugging Face's own exporter."""

import tempfile
from pathlib import Path
from shutil import copy

from optimum.exporters.onnx import main_export


def export(path: Path, repository: str, level: str = "") -> None:
    """`level` is that of onnxruntime's optimiser, such as O2."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"task": "feature-extraction", "library_name": "transformers", "optimize": level or None}
        main_export(repository, folder, do_validation=False, **options)
        copy(Path(folder, "model.onnx"), path)

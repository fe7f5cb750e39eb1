"""Real models and inputs for them. Run as a module in the environment `models`, it puts their files in a folder."""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

MINILM, QUANTIZED_MINILM, RESNET = "model.onnx", "model_quantized.onnx", "resnet18.onnx"


class Call(NamedTuple):
    file: str
    batch: int
    tokens: int = 0

    def inputs(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        if self.file == RESNET:
            return {"pixels": rng.standard_normal((self.batch, 3, 224, 224), np.float32)}
        ids = rng.integers(1000, 30_000, (self.batch, self.tokens))
        lengths = np.linspace(self.tokens, self.tokens / 2, self.batch)[:, None]  # as in a padded batch
        mask = (np.arange(self.tokens) < lengths).astype(np.int64)
        return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _fetch(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    from benchmarks import resnet

    folder.mkdir(parents=True, exist_ok=True)
    for name in (MINILM, QUANTIZED_MINILM):
        if not (folder / name).exists():
            shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}"), folder / name)
    if not (folder / RESNET).exists():
        resnet.export(folder / RESNET)


if __name__ == "__main__":
    _fetch(Path(sys.argv[1]))

"""Convolutional nets from timm."""

from pathlib import Path

import timm

from benchmarks.models.torch import save


def export(path: Path, name: str) -> None:
    save(path, timm.create_model(name, pretrained=True))

"""ResNet-18 and ResNet-50 in torch, with the names that timm's weights have. It needs neither timm nor torchvision."""

from collections import OrderedDict
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from benchmarks.models.torch import save


class _Block(nn.Module):
    def __init__(self, before: int, width: int, stride: int, *, is_bottleneck: bool) -> None:
        super().__init__()
        layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        layers = layers if is_bottleneck else [(width, 3, stride), (width, 3, 1)]
        self.depth, self.after = len(layers), before
        for number, (after, size, step) in enumerate(layers, 1):
            self.add_module(f"conv{number}", nn.Conv2d(self.after, after, size, step, size // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(after))
            self.after = after
        shortcut = [nn.Conv2d(before, self.after, 1, stride, bias=False), nn.BatchNorm2d(self.after)]
        self.downsample = nn.Sequential(*shortcut if before != self.after else ())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y.relu() if number > 1 else y))
        return (y + self.downsample(x)).relu()


def export(path: Path, repository: str) -> None:
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64), relu=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1)
    )
    channels, is_bottleneck = 64, "resnet50" in repository
    for number, count in enumerate((3, 4, 6, 3) if is_bottleneck else (2, 2, 2, 2)):
        layers[f"layer{number + 1}"] = blocks = nn.Sequential()
        for place in range(count):
            blocks.append(_Block(channels, 64 << number, 2 if number and not place else 1, is_bottleneck=is_bottleneck))
            channels = blocks[-1].after
    head = {"mean": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(channels, 1000)}
    model = nn.Sequential(layers | head)
    model.load_state_dict(load_file(hf_hub_download(repository, "model.safetensors")))
    save(path, model)

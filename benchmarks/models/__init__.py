"""Real models: how each file is made, and inputs for it. This module needs only NumPy."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]
Runner = Callable[[Arrays], Iterable[np.ndarray]]
"""A loaded model: from inputs by name to outputs in order."""

_MINILM = "Xenova/all-MiniLM-L6-v2"
RECIPES = {
    # The file: the environment that makes it, the function in this package, and from what. Only int8 files have a `-`.
    "minilm.onnx": ("models", "hub:download", _MINILM, "onnx/model.onnx"),
    "minilm-dynamic.onnx": ("models", "hub:download", _MINILM, "onnx/model_quantized.onnx"),
    "bert.onnx": ("exporters", "transformers:encoder", "google-bert/bert-base-uncased"),
    "bert-dynamic.onnx": ("exporters", "quantized:dynamic", "bert.onnx"),
    "distilgpt2.onnx": ("exporters", "transformers:decoder", "distilbert/distilgpt2"),
    "distilgpt2_plain.onnx": ("models", "gpt2:write", "distilbert/distilgpt2"),
    "smollm2.onnx": ("exporters", "transformers:decoder", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "dinov2.onnx": ("exporters", "transformers:encoder", "facebook/dinov2-small"),
    "whisper.onnx": ("exporters", "transformers:encoder", "openai/whisper-tiny"),
    "resnet18.onnx": ("models", "resnet:export", "timm/resnet18.a1_in1k"),
    "resnet50.onnx": ("models", "resnet:export", "timm/resnet50.a1_in1k"),
    "mobilenetv2.onnx": ("timm", "timm:export", "mobilenetv2_100.ra_in1k"),
    "mobilenetv3.onnx": ("timm", "timm:export", "mobilenetv3_large_100.ra_in1k"),
    "efficientnet.onnx": ("timm", "timm:export", "efficientnet_b0.ra_in1k"),
    "resnet18-qdq.onnx": ("exporters", "quantized:static", "resnet18.onnx"),
    "resnet50-qdq.onnx": ("exporters", "quantized:static", "resnet50.onnx"),
    "mobilenetv2-qdq.onnx": ("exporters", "quantized:static", "mobilenetv2.onnx"),
    "mobilenetv1.tflite": ("tensorflow", "keras:convert", "MobileNet"),
    "mobilenetv1-int8.tflite": ("tensorflow", "keras:convert", "MobileNet"),
    "mobilenetv2.tflite": ("tensorflow", "keras:convert", "MobileNetV2"),
    "mobilenetv2-int8.tflite": ("tensorflow", "keras:convert", "MobileNetV2"),
    "gru.onnx": ("models", "recurrent:export", "GRU"),
    "lstm.onnx": ("models", "recurrent:export", "LSTM"),
    "rnn.onnx": ("models", "recurrent:export", "RNN"),
    "script.onnx": ("models", "recurrent:export", "script"),
    "minilm_extended.onnx": ("exporters", "quantized:extended", "minilm.onnx"),
    "minilm_fused.onnx": ("exporters", "quantized:fused", "minilm.onnx"),
    "minilm_4bit.onnx": ("exporters", "quantized:four_bits", "minilm.onnx", "QOperator"),
    "minilm_4bit_qdq.onnx": ("exporters", "quantized:four_bits", "minilm.onnx", "QDQ"),
    "piper.onnx": (
        "models",
        "hub:download",
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    ),
    "minilm_optimum.onnx": ("optimum", "optimum:export", "sentence-transformers/all-MiniLM-L6-v2"),
    "minilm_optimum_o3.onnx": ("optimum", "optimum:export", "sentence-transformers/all-MiniLM-L6-v2", "O3"),
    "kokoro.onnx": ("models", "hub:download", "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "rows_forest.onnx": ("tabular", "tabular:forest"),
    "rows_boosted.onnx": ("tabular", "tabular:boosted"),
    "layers.onnx": ("models", "torch:three_layers"),
    # These are folders.
    "rows": ("tabular", "tabular:of_each_kind"),
    "mediapipe": ("models", "published:wheel", "mediapipe==0.10.14"),
    "micro": ("models", "published:repository", "tensorflow/tflite-micro"),
    "tiny": ("models", "published:repository", "mlcommons/tiny"),
}
_CACHES = {"distilgpt2": (6, 12, 64), "smollm2": (30, 3, 64)}
"""Each decoder's layers, heads with keys of their own, and the size of a head."""


class Call(NamedTuple):
    file: str
    batch: int = 1
    tokens: int = 12
    past: int = 0
    generated: int = 0
    """How many tokens a decoder adds to those given."""
    new_lengths: int = 0
    """How many runs make a call, each a token longer than the one before. No length comes twice."""
    in_one_call: bool = False
    """Whether the service generates with `loop`. A peer is driven from Python all the same."""

    def inputs(self, seed: int = 0) -> Arrays:
        rng, (name, _, kind) = np.random.default_rng(seed), self.file.partition(".")
        if kind == "tflite":
            pixels = rng.integers(-128, 128, (self.batch, 224, 224, 3), np.int8)
            return {"pixels": pixels if name.endswith("int8") else pixels / np.float32(128)}
        ids = rng.integers(1000, 30_000, (self.batch, self.tokens))
        if name.startswith(("minilm", "bert")):
            lengths = np.linspace(self.tokens, self.tokens / 2, self.batch)[:, None]  # as in a padded batch
            mask = (np.arange(self.tokens) < lengths).astype(np.int64)
            return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        if name in ("gru", "lstm", "rnn", "script"):
            return {"x": rng.standard_normal((self.batch, self.tokens, 128), np.float32)}
        if name.startswith("rows"):
            return {"X": rng.standard_normal((self.batch, 30), np.float32)}
        if name == "piper":  # The scales leave out its noise.
            return {"input": ids % 46 + 14, "input_lengths": np.int64([self.tokens]), "scales": np.float32([0, 1, 0])}
        if name == "kokoro":
            style = rng.standard_normal((1, 256), np.float32) / 10
            return {"input_ids": ids % 46 + 43, "style": style, "speed": np.float32([1])}
        if name in _CACHES:
            layers, heads, size = _CACHES[name]
            return _step(ids, rng.standard_normal((2 * layers, self.batch, heads, self.past, size), np.float32))
        key, *shape = {"whisper": ("features", 80, 3000), "layers": ("x", 16)}.get(name, ("pixels", 3, 224, 224))
        return {key: rng.standard_normal((self.batch, *shape), np.float32)}

    def on(self, run: Runner) -> Callable[[], Iterable[np.ndarray]]:
        """What is timed, the same for every contender."""
        if self.generated:
            return partial(_generate, run, self.inputs(), self.generated)
        if self.new_lengths:
            unseen = iter([self._replace(tokens=tokens).inputs() for tokens in range(self.tokens, 512)])
            return lambda: [output for inputs in islice(unseen, self.new_lengths) for output in run(inputs)]
        return partial(run, self.inputs())


def _generate(run: Runner, inputs: Arrays, count: int) -> list[np.ndarray]:
    """The likeliest token, `count` times over. The cache that a step gives goes into the next."""
    tokens = []
    for _ in range(count):
        logits, *cache = run(inputs)
        tokens.append(logits[:, -1:].argmax(-1))
        inputs = _step(tokens[-1], cache)
    return [np.hstack(tokens)]


def _step(ids: np.ndarray, cache: Sequence[np.ndarray]) -> Arrays:
    (batch, tokens), past = ids.shape, cache[0].shape[2]
    return {
        "input_ids": ids,
        "attention_mask": np.ones((batch, past + tokens), np.int64),
        "position_ids": np.tile(np.arange(past, past + tokens), (batch, 1)),
        **{f"past_{number}": part for number, part in enumerate(cache)},
    }

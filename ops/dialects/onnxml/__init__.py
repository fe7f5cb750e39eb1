"""ONNX's domain ai.onnx.ml. What it has as a list of weights or labels in an attribute is an operand here."""

from tensorops.ops.dialects.onnxml import features, linear, svm, trees
from tensorops.ops.dialects.onnxml.common import dialect

__all__ = ["dialect", "features", "linear", "svm", "trees"]

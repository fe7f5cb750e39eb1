"""Resize, normalise, classify and pick the top 5, behind one call.

    python examples/image_pipeline.py resnet18.onnx photo.npy

The model is any ImageNet classifier of opset 18 or later, such as `torch.onnx.export` writes. The photo is uint8
`[height, width, 3]`, of any size.
"""

import os
import sys

import numpy as np
import onnx

from tensorops.client import Client

BEFORE = """
before (uint8[height, width, 3] image) => (float[1, 3, 224, 224] normalised)
<int64[2] short_side = {256, 256}, int64[2] crop = {224, 224}, int64[1] batch_axis = {0},
 float[3] mean = {123.675, 116.28, 103.53}, float[3] deviation = {58.395, 57.12, 57.375}>
{
    real = Cast<to = 1>(image)
    resized = Resize<axes = [0, 1], mode = "linear", antialias = 1, keep_aspect_ratio_policy = "not_smaller">(
        real, , , short_side)
    cropped = CenterCropPad<axes = [0, 1]>(resized, crop)
    centred = Sub(cropped, mean)
    scaled = Div(centred, deviation)
    channels_first = Transpose<perm = [2, 0, 1]>(scaled)
    normalised = Unsqueeze(channels_first, batch_axis)
}
"""
AFTER = """
after (float[1, count] scores) => (float[1, 5] probabilities, int64[1, 5] classes) <int64[1] five = {5}>
{
    shares = Softmax(scores)
    probabilities, classes = TopK(shares, five)
}
"""


def pipeline(classifier: onnx.ModelProto) -> onnx.ModelProto:
    versions = {"ir_version": classifier.ir_version, "opset_imports": classifier.opset_import}
    before, after = (onnx.helper.make_model(onnx.parser.parse_graph(text), **versions) for text in (BEFORE, AFTER))
    classifier = onnx.compose.add_prefix(classifier, "classifier/")  # so that none of its names meets ours
    (pixels,), (logits,) = classifier.graph.input, classifier.graph.output
    joined = onnx.compose.merge_models(before, classifier, [("normalised", pixels.name)])
    return onnx.compose.merge_models(joined, after, [(logits.name, "scores")])


if __name__ == "__main__":
    with Client(os.environ.get("TENSOROPS_URL", "http://127.0.0.1:8000")) as client:
        client.put_program("classify", pipeline(onnx.load(sys.argv[1])).SerializeToString())
        best = client.run_program("classify", [np.load(sys.argv[2])])
    for label, probability in zip(best["classes"][0], best["probabilities"][0], strict=True):
        print(f"class {label}: {probability:.1%}")

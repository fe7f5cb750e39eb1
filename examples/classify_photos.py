"""Classify a folder of JPEGs of any sizes into one table.

    tensorops serve --allow-root FOLDER &
    python examples/classify_photos.py FOLDER resnet18.onnx

It reads FOLDER/photos/*.jpg, and writes FOLDER/labels.parquet. The model is any ImageNet classifier.
The resize is Pillow's bilinear one, without its rounding to bytes.
"""

import os
import sys
from pathlib import Path

from tensorops.client import Client

CLASSIFY = {
    "inputs": {"photo": {"dtype": "uint8", "shape": [None, None, 3]}},
    "expr": """
        x = astype(photo, float32)
        x = onnx.Resize(x, sizes=[224, 224, 3], mode="linear", antialias=True, exclude_outside=True)
        x = (x - astype([123.675, 116.28, 103.53], float32)) / astype([58.395, 57.12, 57.375], float32)
        shares = softmax(program.model(permute_dims(x, axes=[2, 0, 1])[None])[0])
        argmax(shares), max(shares)""",
    "outputs": [{"as": "label"}, {"as": "probability"}],
}

if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    photos, table = {"uri": f"{folder}/photos/*.jpg", "mode": "RGB"}, {"uri": f"{folder}/labels.parquet"}
    with Client(os.environ.get("TENSOROPS_URL", "http://127.0.0.1:8000")) as client:
        client.put_program("model", Path(sys.argv[2]))
        client.put_program("classify", CLASSIFY)
        job = client.submit_job([{"program": "classify", "each": {"photo": photos}, "outputs": [table]}])
        job = client.wait_for_job(job["id"])
    print(f"{job['state']}: {job['progress']['done']} rows in {table['uri']}", job["reason"] or "")

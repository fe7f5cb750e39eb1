"""Lay one 8-bit image over another through an alpha mask, as a stored program that runs in one pass."""

import os

import numpy as np

from tensorops.client import Client

IMAGE = {"dtype": "uint8", "shape": [None, None, 3]}
BLEND = {
    "inputs": {"top": IMAGE, "bottom": IMAGE, "alpha": {"dtype": "float32", "shape": [None, None]}},
    "expr": "astype(round(alpha[..., None] * top + (1 - alpha[..., None]) * bottom), dtype='uint8')",
}

top, bottom = np.random.default_rng(0).integers(0, 256, (2, 720, 1280, 3), np.uint8)
alpha = np.tile(np.linspace(0, 1, 1280, dtype=np.float32), (720, 1))

with Client(os.environ.get("TENSOROPS_URL", "http://127.0.0.1:8000")) as client:
    client.put_program("image-blend", BLEND)
    image = client.run_program("image-blend", {"top": top, "bottom": bottom, "alpha": alpha})["output"]

assert (image == np.round(alpha[..., None] * top + (1 - alpha[..., None]) * bottom)).all()
print(f"blended a {image.dtype} image of shape {image.shape}")

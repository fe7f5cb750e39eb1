"""Blend two models' bfloat16 logits, mask them and take the top 20: megabytes go in, and kilobytes come back."""

import os

import ml_dtypes
import numpy as np

from tensorops.client import Client

rng = np.random.default_rng(0)
a, b = rng.normal(size=(2, 8, 128_000)).astype(ml_dtypes.bfloat16)
allowed = rng.random(128_000) < 0.9

with Client(os.environ.get("TENSOROPS_URL", "http://127.0.0.1:8000")) as client:
    client.put_tensor("allowed", allowed)  # once; every call then only names it
    values, tokens = client.evaluate(
        "top_k(where(allowed, w * a + (1 - w) * b, -inf), k=20)", a=a, b=b, w=0.75, allowed={"ref": "allowed"}
    )

weight = ml_dtypes.bfloat16
blended = np.where(allowed, (weight(0.75) * a + weight(0.25) * b).astype(np.float32), -np.inf)
assert (tokens == np.argsort(-blended, stable=True)[:, :20]).all()
print(f"sent {a.nbytes + b.nbytes:,} bytes, got {values.nbytes + tokens.nbytes:,}; best tokens {tokens[:, 0]}")

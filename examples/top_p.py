"""Top-p sampling as a stored program: draw from the fewest likeliest tokens whose probabilities reach p.

The service has no random numbers, so the caller sends one uniform draw for each row, and a draw can be repeated.
"""

import os

import numpy as np

from tensorops.client import Client

TOP_P = """
    weights, tokens = top_k(softmax(logits / temperature), k=1024)
    before = cumulative_sum(weights, axis=-1) - weights
    totals = cumulative_sum(where(before < p, weights, 0), axis=-1)
    chosen = argmax(totals >= draws[:, None] * totals[:, -1:], axis=-1, keepdims=True)
    take_along_axis(tokens, chosen)[:, 0]
"""
INPUTS = {
    "logits": {"dtype": "float32", "shape": [None, None]},
    "draws": {"dtype": "float32", "shape": [None]},
    "p": 0.9,
    "temperature": 1.0,
}

rng = np.random.default_rng(0)
logits = np.full((1000, 2000), -30, np.float32)
logits[:, :4] = np.log([0.5, 0.3, 0.15, 0.05])
with Client(os.environ.get("TENSOROPS_URL", "http://127.0.0.1:8000")) as client:
    client.put_program("top_p", {"inputs": INPUTS, "expr": TOP_P})
    tokens = client.run_program("top_p", [logits, rng.random(len(logits), np.float32)])["output"]

print(f"tokens drawn: {np.unique(tokens).tolist()}, so often: {np.bincount(tokens).tolist()}")

"""Embed a text, search a resident table and take the best 5, in one call.

    python examples/semantic_search.py minilm.onnx texts.npy

The model is a sentence encoder, such as onnx/model.onnx of Xenova/all-MiniLM-L6-v2. The texts are the ids of their
tokens, as int64 `[texts, length]`, padded with zeros. The first text is also the query.
"""

import os
import sys

import numpy as np

from tensorops.client import Client

TOKENS = {"dtype": "int64", "shape": [None, None]}
EMBED = {
    "inputs": {"ids": TOKENS, "mask": TOKENS},
    "expr": """
        hidden = program.encoder(input_ids=ids, attention_mask=mask, token_type_ids=zeros_like(ids))
        total = sum(where(mask[..., None] > 0, hidden, 0), axis=1)
        total / sqrt(sum(total * total, axis=1, keepdims=True))
    """,
}
SEARCH = {
    "inputs": {"ids": TOKENS, "mask": TOKENS, "table": {"ref": "texts"}},
    "expr": "scores, rows = top_k(table @ program.embed(ids, mask)[0], k=5); scores, rows",
    "outputs": [{"as": "scores", "dtype": "float32", "shape": [5]}, {"as": "rows", "dtype": "int64", "shape": [5]}],
}

if __name__ == "__main__":
    ids = np.load(sys.argv[2])
    mask = (ids > 0).astype(np.int64)
    with Client(os.environ.get("TENSOROPS_URL", "http://127.0.0.1:8000")) as client:
        client.put_program("encoder", sys.argv[1])
        client.put_program("embed", EMBED)
        client.run_program("embed", [ids, mask], outputs=[{"store": "texts"}])
        client.put_program("search", SEARCH)
        best = client.run_program("search", [ids[:1], mask[:1]])
    for row, score in zip(best["rows"], best["scores"], strict=True):
        print(f"text {row}: {score:.3f}")

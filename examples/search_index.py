"""A search index that stays on the service: vectors and their tags, which grow together and change by the row."""

import os

import numpy as np

from tensorops.client import Client

WIDTH, NEWS, SPORT, DELETED = 64, 1, 2, -1
SEARCH = {
    "inputs": {
        "query": {"dtype": "float32", "shape": [WIDTH]},
        "tag": {"dtype": "int32", "shape": []},
        "vectors": {"ref": "index.vectors"},
        "tags": {"ref": "index.tags"},
    },
    "expr": "scores, rows = top_k(where(tags == tag, vectors @ query, -inf), k=3); where(scores > -inf, rows, -1)",
}


def add(client: Client, vectors: np.ndarray, tags: np.ndarray) -> range:
    """One commit, so no search sees a vector without its tag. The new length tells which rows these became."""
    entry, _ = client.patch_tensors({"index.vectors": {"append": vectors}, "index.tags": {"append": tags}})
    return range(entry["shape"][0] - len(vectors), entry["shape"][0])


def search(client: Client, query: np.ndarray, tag: int) -> list[int]:
    return [row for row in client.run_program("search", [query, tag])["output"].tolist() if row >= 0]


def embeddings(count: int) -> np.ndarray:
    vectors = rng.standard_normal((count, WIDTH), np.float32)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


rng = np.random.default_rng(0)
with Client(os.environ.get("TENSOROPS_URL", "http://127.0.0.1:8000")) as client:
    client.put_tensor("index.vectors", np.empty((0, WIDTH), np.float32))
    client.put_tensor("index.tags", np.empty(0, np.int32))
    client.put_program("search", SEARCH)
    for _ in range(5):
        add(client, embeddings(4000), rng.choice(np.int32([NEWS, SPORT]), 4000))

    (row,) = add(client, story := embeddings(1), np.int32([NEWS]))
    print(f"as news, the story is the best match: {search(client, story[0], NEWS)[0] == row}")
    print(f"as sport, it is found: {row in search(client, story[0], SPORT)}")
    client.patch_tensor("index.tags", set=DELETED, rows=[row])
    print(f"once deleted, it is found: {row in search(client, story[0], NEWS)}")

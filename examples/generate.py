"""Sample 64 tokens from a decoder in one call. Its cache grows at each step, and never leaves the service's memory.

    python examples/generate.py distilgpt2.onnx 464 3139 286 4881 318

The model takes `input_ids`, `attention_mask`, `position_ids` and its cache, as `[batch, heads, length, size]`. It gives
the logits, and then the cache in the same order. The prompt is the ids of its tokens.
"""

import os
import sys

from tensorops.client import Client

STEP = """
    logits, {cache} = program.{model}({operands})
    scores = logits[0, -1]
    token = {choice}
    input_ids = token[None, None]
    attention_mask = concat([attention_mask, ones_like(input_ids)], axis=1)
    position_ids = position_ids[:, -1:] + 1
    token
"""
GENERATE = """
    ones = ones_like(prompt)[None]
    empty = zeros(shape={empty}, dtype={dtype})
    loop(count, prompt[None], ones, cumulative_sum(ones, axis=1) - 1, temperature, {empties},
         body="{model}.step", carry={carry}, stack=["token"])[-1]
"""
INPUTS = {
    "prompt": {"dtype": "int64", "shape": [None]},
    "count": {"dtype": "int64", "shape": []},
    "temperature": {"dtype": "float32", "data": 0.8},
}
TEXT = ["input_ids", "attention_mask", "position_ids"]


def put_generator(client: Client, model: str, choice: str = "categorical(scores / temperature)") -> None:
    """Stores `MODEL.step`, which gives one token, and `MODEL.generate`, which repeats that."""
    ports = client.get_program(model)["inputs"]
    cache = {port["name"]: f"past_{number}" for number, port in enumerate(ports) if port["name"] not in TEXT}
    past = next(port for port in ports if port["name"] in cache)
    _, heads, _, size = past["shape"] or ()

    operands = ", ".join(cache.get(port["name"], port["name"]) for port in ports)
    step = STEP.format(model=model, operands=operands, cache=", ".join(cache.values()), choice=choice)
    client.put_program(f"{model}.step", {"inputs": [*TEXT, "temperature", *cache.values()], "expr": step})

    carry, empties = {name: name for name in [*TEXT, *cache.values()]}, ", ".join(["empty"] * len(cache))
    generate = GENERATE.format(
        model=model, empty=[1, heads, 0, size], dtype=past["dtype"], empties=empties, carry=carry
    )
    client.put_program(f"{model}.generate", {"inputs": INPUTS, "expr": generate})


if __name__ == "__main__":
    with Client(os.environ.get("TENSOROPS_URL", "http://127.0.0.1:8000")) as client:
        client.put_program("decoder", sys.argv[1])
        put_generator(client, "decoder")
        tokens = client.run_program("decoder.generate", {"prompt": [*map(int, sys.argv[2:])], "count": 64}, seed=1)
    print(*tokens["output"])

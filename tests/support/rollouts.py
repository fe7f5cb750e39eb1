"""Changing a program's version under callers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np

from support.servers import wait_for
from tensorops.client import Client


def model(number):
    """It has weights, so it is warmed up. For an input of ones, every element of both outputs tells the number."""
    inputs = {"x": {"dtype": "float32", "shape": [None, 64]}, "w": np.eye(64, dtype="f4") * number}
    return {
        "inputs": inputs,
        "expr": f"product = x @ w; total = x * {number}; product",
        "outputs": ["product", "total"],
    }


def roll_out_under_callers(urls, callers=6):
    """Changes go to the first URL. No call may fail, mix versions, or get one that was replaced before it began."""
    changes = [None]  # An entry is added when a change begins, and has its version once that has been answered.
    seen, stop = set(), threading.Event()

    def call(url):
        with Client(url, retries=0) as client:
            for rows in count():
                if stop.is_set():
                    return
                settled = sum(map(bool, changes)) - 1
                results = client.run_program("rolling", [np.ones((1 + rows % 3, 64), "f4")])
                assert {*np.unique(results["product"]), *np.unique(results["total"])} == {results.version}
                assert results.version in expected[settled : len(changes)]
                seen.add((url, settled, results.version))

    expected = [1, 2, 1, 3]
    with Client(urls[0], retries=0) as client, ThreadPoolExecutor(callers) as pool:
        changes[0] = client.put_program("rolling", model(1))["version"]
        calls = [pool.submit(call, urls[number % len(urls)]) for number in range(callers)]
        steps = (
            lambda: client.put_program("rolling", model(2)),
            lambda: client.roll_back_program("rolling"),
            lambda: client.put_program("rolling", model(3)),
        )
        try:
            for step in (*steps, None):
                wanted = {(url, len(changes) - 1, changes[-1]) for url in urls}
                wait_for(lambda: wanted <= seen or any(each.done() for each in calls))  # noqa: B023
                if step:
                    changes.append(None)
                    changes[-1] = step()["version"]
        finally:
            stop.set()
        for each in calls:
            each.result()
    assert changes == expected

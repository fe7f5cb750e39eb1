"""An item's random numbers are fixed when it is submitted."""

import numpy as np
import pytest

from support.random_numbers import fractions
from support.tensors import assert_same_bits
from tensorops import ops
from tensorops.schemas.codecs import msgpack
from tensorops.schemas.limits import TRUSTED


def test_an_item_is_queued_with_its_seed(bench):
    job = bench.submit({"expr": "uniform(size=3)"}, {"expr": "ones(3)"})
    queued = bench.sql("SELECT body FROM tensorops_items ORDER BY position")
    random, plain = (msgpack.decode(body, TRUSTED) for (body,) in queued)
    bench.work()
    result = bench.manager.result(job, 0)
    assert result["seed"] == random["seed"]
    assert_same_bits(result["outputs"][0]["data"], fractions([3], seed=random["seed"]))
    assert "seed" not in plain | bench.manager.result(job, 1)


@pytest.mark.parametrize("padding", ["", " " * 5000], ids=["an item for each file", "one for all"])
def test_each_file_has_a_seed_of_its_own(bench, padding):
    for name in "ab":
        bench.saved(f"{name}.npy", np.zeros(3))
    item = {"expr": "uniform(x)" + padding, "each": {"x": "*.npy"}}
    job = bench.submit(item, item, item | {"seed": 1}, item | {"seed": 1})
    bench.work()
    results = [bench.manager.result(job, index) for index in range(8)]
    seeds = [result["seed"] for result in results]
    assert (len(set(seeds)), seeds[4:6]) == (6, seeds[6:])
    for result in results:
        assert_same_bits(result["outputs"][0]["data"], fractions([3], seed=result["seed"]))


@pytest.mark.slow
def test_a_streamed_item_gives_the_bits_of_a_call(bench):
    x, expr = np.ones((3, 70_001), "f4"), "normal(x), categorical(permute_dims(x))"
    item = {"expr": expr, "inputs": {"x": bench.saved("x.npy", x)}, "seed": 2}
    assert any(stage.tasks > 1 for stage in bench.plan_of(item).stages)
    for output, expected in zip(bench.run(item), ops.evaluate(expr, x=x, seed=2), strict=True):
        assert_same_bits(output["data"], expected)

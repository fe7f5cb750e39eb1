"""The types of the replies say what the service sends."""

import types
import typing

import numpy as np
import pytest
from typing_extensions import is_typeddict

from tensorops.client import replies
from tensorops.schemas import replies as models


def fits(value, kind):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if is_typeddict(kind):
        hints = typing.get_type_hints(kind)
        has_keys = type(value) is dict and kind.__required_keys__ <= value.keys() <= hints.keys()
        return has_keys and all(fits(each, hints[key]) for key, each in value.items())
    if origin in (types.UnionType, typing.Union):
        return any(fits(value, part) for part in parts)
    if origin in (list, dict):
        return type(value) is origin and all(
            fits(each, parts[-1]) for each in (value.values() if origin is dict else value)
        )
    if origin is typing.Literal:
        return value in parts
    return kind is typing.Any or isinstance(value, (float, int) if kind is float else origin or kind)


@pytest.mark.parametrize("name", ["Job", "Port", "ProgramEntry", "Progress"])
def test_a_type_has_the_fields_of_the_services_model(name):
    assert typing.get_type_hints(getattr(replies, name)).keys() == getattr(models, name).model_fields.keys()


@pytest.mark.slow
def test_real_replies_fit_their_types(client):
    x = np.array([1.0, -2.0], np.float32)
    definition = {"inputs": {"x": {"dtype": "float32", "shape": [None]}}, "expr": "y = -x; y"}
    job = client.submit_job([{"op": "abs", "inputs": [x]}])
    for reply, kind in [
        (client.put_tensor("typed", x, ttl=60), replies.ResidentEntry),
        (client.list_tensors(), list[replies.ResidentEntry]),
        (client.store_array("typed", -client.array("typed")), replies.TensorDescription),
        (client.run_op("argwhere", [x], dry_run=True)["output"], replies.TensorDescription),
        (client.get_op("sum"), replies.OpEntry),
        (client.list_devices(), list[replies.DeviceEntry]),
        (client.put_program("typed", definition), replies.ProgramEntry),
        (client.diff("typed", [x], observed={"y": x}), replies.DiffReply),
        (client.compare("where", [[True, False], x, np.ones((2, 2), "f4")], observed=x), replies.CompareReply),
        (client.translate("add", "tosa", [x, x]), replies.TranslateReply),
        (job, replies.Job),
        (client.wait_for_job(job["id"]), replies.Job),
    ]:
        assert fits(reply, kind), reply
    client.delete_job(job["id"])
    client.delete_program("typed")
    client.delete_tensor("typed")

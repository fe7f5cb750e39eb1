"""The shallow walk of an ONNX file, against the onnx package."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tensorops import errors
from tensorops.ops.importers import definition_at
from tensorops.ops.importers.onnx.parsing import external_entries, tensors_within
from tensorops.schemas.limits import Limits
from tensorops.schemas.onnx_files import OWN_FILE, external_files, without_weights


def weight(name):
    return numpy_helper.from_array(np.full(1100, ord(name), np.float32), name)


def everywhere():
    """A model with a large tensor in each place that can have one, and in each encoding."""
    floats, doubles = (helper.make_tensor(name, code, [1100], range(1100)) for name, code in (("f", 1), ("d", 11)))
    (loaded := weight("l")).data_location = onnx.TensorProto.DEFAULT  # as `onnx.load` leaves it
    branch = helper.make_graph([helper.make_node("Constant", [], ["c"], value=weight("c"))], "b", [], [], [weight("b")])
    function = helper.make_function(
        "own", "f", [], [], [helper.make_node("Constant", [], ["u"], value=weight("u"))], []
    )
    nodes = [helper.make_node("If", ["x"], ["y"], then_branch=branch)]
    return helper.make_model(helper.make_graph(nodes, "g", [], [], [floats, doubles, loaded]), functions=[function])


def test_large_tensors_become_external_data_in_the_same_file():
    model, copied = everywhere(), []
    content = model.SerializeToString()
    trimmed = onnx.load_from_string(without_weights(content, Limits(), copied.append))
    assert sum(copied) < 500
    for tensor, original in zip(tensors_within(trimmed), tensors_within(model), strict=True):
        entries = external_entries(tensor)
        assert entries["location"] == OWN_FILE
        data = content[int(entries["offset"]) :][: int(entries["length"])]
        assert data == numpy_helper.to_array(original).tobytes()
        tensor.CopyFrom(original)
    assert trimmed == model


def test_external_data_is_found_everywhere_and_wins_over_raw_data():
    model = everywhere()
    for tensor in tensors_within(model):
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="offset", value="0")
        tensor.external_data.add(key="location", value=f"{tensor.name}.é")
    content = model.SerializeToString()
    assert sorted(external_files(content)) == [f"{name}.é" for name in "bcdflu"]
    assert without_weights(content, Limits(), int) == content
    assert external_files(everywhere().SerializeToString()) == []


def test_the_tensors_of_a_forest_stay_in_the_model():
    node = helper.make_node("TreeEnsemble", [], [], domain="ai.onnx.ml", leaf_weights=weight("w"))
    content = helper.make_model(helper.make_graph([node], "g", [], [])).SerializeToString()
    assert without_weights(content, Limits(), int) == content


def test_damage_is_refused_and_never_makes_a_file_sound():
    content, rng = everywhere().SerializeToString(), np.random.default_rng(0)
    structure = np.flatnonzero(np.frombuffer(content, np.uint8)[:60])
    for place in rng.choice(structure, 200):
        damaged = content[:place] + rng.bytes(1) + content[place + 1 :]
        with contextlib.suppress(errors.MalformedBody):
            assert _parses(without_weights(damaged, Limits(), int)) == _parses(damaged)
    with pytest.raises(errors.MalformedBody):
        external_files(content[:-9])
    nested = inner = onnx.ModelProto().graph
    for _ in range(40):
        inner = inner.node.add().attribute.add().g
    inner.name = "deep"
    with pytest.raises(errors.MalformedBody):
        external_files(b":" + _length(serialized := nested.SerializeToString()) + serialized)


def test_a_file_of_countless_fields_is_not_walked_to_its_end():
    with pytest.raises(errors.LimitExceeded, match="MAX_LISTS"):
        without_weights(b"\x08\x01" * 10**6, Limits(max_lists=1000), int)


def _parses(content):
    with contextlib.suppress(Exception):
        return bool(onnx.load_from_string(content))
    return False


def _length(payload):
    return bytes([len(payload) & 127 | 128, len(payload) >> 7])


@pytest.mark.parametrize("name", ["w", "ww"])
def test_weights_that_are_loaded_in_process_are_aligned(tmp_path, name):
    graph = helper.make_graph([], "g", [], [helper.make_empty_tensor_value_info(name)], [weight("w")])
    graph.initializer[0].name = name
    onnx.save(helper.make_model(graph), tmp_path / "m.onnx")
    (tensor,) = (node["inputs"][0] for node in definition_at(tmp_path / "m.onnx", Limits())["nodes"])
    assert np.frombuffer(tensor["data"], np.float32).flags.aligned

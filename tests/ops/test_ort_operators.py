"""What files with onnxruntime's own operators may hold, and what is refused."""

import numpy as np
import pytest

from support.engines import ProgramRunner, compiling_engine, engine_with
from support.packed_models import model_of
from support.tensors import assert_close
from tensorops import errors, ops
from tensorops.ops.importers.onnx import definition_of

ENGINE, X = engine_with(), np.float32([[[3, -4]]])


def loaded(text, engine=ENGINE, **weights):
    return ProgramRunner(engine, **definition_of(model_of(text, **weights).SerializeToString(), {}, engine.limits))


def of_one_node(node):
    return loaded(f"(float[1, 1, 2] x) => (float[1, 1, 2] y) {{ y = {node} }}")(x=X)[0]


def test_simplified_layer_normalization_has_the_default_domain():
    assert_close(of_one_node("SimplifiedLayerNormalization<epsilon = 3.5>(x, x)"), X * X / 4)


def test_empty_inputs_may_follow_the_last_that_is_known():
    assert_close(of_one_node('com.microsoft.FastGelu(x, "", "")'), ops.call("ort.FastGelu", X))


@pytest.mark.parametrize(
    ("node", "named"),
    [
        ("nchwc.ReorderInput(x)", "nchwc.ReorderInput, .*ORT_ENABLE_EXTENDED"),
        ("NhwcMaxPool(x)", "NhwcMaxPool, .*ORT_ENABLE_EXTENDED"),
        ('MultiHeadAttention<num_heads = 1>(x, x, x, "", "", "", "", "", x)', "after past_value"),
        ("MultiHeadAttention<num_heads = 1, other = 1>(x, x, x)", "'other'"),
        ("Attention<num_heads = 1, do_rotary = 1>(x, x)", "do_rotary"),
        ('FusedConv<activation = "Erf">(x, x)', "'Erf'"),
        ('FusedConv<activation = "Clip">(x, x)', "needs 2 numbers"),
    ],
)
def test_what_is_not_honoured_is_refused(node, named):
    with pytest.raises(errors.TensorOpsError, match=named):
        of_one_node(f"com.microsoft.{node}")


def test_present_is_refused_only_where_it_is_asked_for_and_has_no_shape():
    node = "com.microsoft.Attention<num_heads = 1, qkv_hidden_sizes = [1, 1, 2]>(x, w)"
    text, w = "(float[1, 1, 2] x) => ({}) {{ y, p = " + node + " }}", np.ones((2, 4), "f4")
    assert loaded(text.format("float[1, 1, 2] y"), w=w)(x=X)[0].tolist() == [[[-1, -1]]]
    with pytest.raises(errors.InvalidValue, match="present needs"):
        loaded(text.format("float[] p"), w=w)(x=X)


@pytest.mark.parametrize("last_key", [-1, 4, 2**31 - 1])
def test_lengths_that_the_cache_cannot_hold_are_refused(last_key):
    x, past = np.ones((1, 1, 8), "f4"), np.ones((1, 1, 3, 8), "f4")
    with pytest.raises(errors.InvalidValue, match="seqlens_k"):
        ops.call(
            "ort.GroupQueryAttention",
            x,
            x,
            x,
            past,
            past,
            np.int32([last_key]),
            np.int32(9),
            num_heads=1,
            kv_num_heads=1,
        )


@pytest.mark.slow
def test_a_decoder_s_steps_share_a_plan_and_give_what_the_whole_prompt_does(monkeypatch):
    text = """(float[1, S, 32] x, float[1, 1, P, 8] k, float[1, 1, P, 8] v, int32[1, T] mask)
    => (float[1, S, 16] y, float[1, 1, T, 8] k2, float[1, 1, T, 8] v2)
    <int32 one = {1}, int64 second = {1}, int64[1] axes = {1}> {
        count = ReduceSum<keepdims = 0>(mask, axes) last = Sub(count, one)
        shape = Shape(mask) length = Gather(shape, second) total = Cast<to = 6>(length)
        y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(x, "", "", k, v, last, total)
    }"""
    model, x = loaded(text, compiling_engine()), np.random.default_rng(0).standard_normal((1, 12, 32), "f4")
    k = v = np.zeros((1, 1, 0, 8), "f4")
    whole, k, v = model(x=x, k=k, v=v, mask=np.ones((1, 12), "i4"))
    k, v = k[:, :, :4], v[:, :, :4]
    for step in range(4, 12):
        if step == 8:
            monkeypatch.delattr("tensorops.ops.engine.make_plan")
        y, k, v = model(x=x[:, step, None], k=k, v=v, mask=np.ones((1, step + 1), "i4"))
        assert y.tobytes() == whole[:, step].tobytes()

"""Weights of a few bits: their encodings, that they stay packed, and that unpacking in a product changes no bit."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support.engines import ProgramRunner, compiling_engine, engine_with, run
from support.packed_models import model_of, random_codes
from support.tensors import assert_same_bits, assert_same_values
from tensorops import errors
from tensorops.ops.backends.cpu.target import Target, host
from tensorops.ops.backends.weights import Weights
from tensorops.ops.dialects.onnx.packed import PACKED_BY_CODE
from tensorops.ops.importers.onnx import definition_of

REFERENCE = engine_with(backend="reference")
DEQUANTIZED = (
    "(float[M, K] x) => (float[M, N] y) {{ w = DequantizeLinear<axis = {}, block_size = {}>(q, s, z) y = {} }}"
)


class Widest(Target):
    vector_bytes = 64


class CountedWeights(Weights):
    nbytes = 0

    def prepare(self, preparations):
        arrays = super().prepare(preparations)
        self.nbytes = max(self.nbytes, sum(array.nbytes for array in arrays.values()))
        return arrays


def loaded(model, engine=REFERENCE, weights=None, **files):
    return ProgramRunner(engine, weights, **definition_of(model.SerializeToString(), files, engine.limits))


@pytest.mark.parametrize("code", PACKED_BY_CODE, ids=lambda code: PACKED_BY_CODE[code].name)
def test_every_bit_pattern_is_what_onnx_says_in_each_of_a_tensor_s_forms(code):
    data = bytes(range(256))
    raw = helper.make_tensor("w", code, [2048 // PACKED_BY_CODE[code].bits], data, raw=True)
    raw.dims[0] -= PACKED_BY_CODE[code].bits < 8  # The last byte is not full.
    listed = onnx.TensorProto(name="w", data_type=code, dims=raw.dims, int32_data=data)
    external = onnx.TensorProto(name="w", data_type=code, dims=raw.dims, data_location=onnx.TensorProto.EXTERNAL)
    external.external_data.add(key="location", value="file")
    for tensor in (raw, listed, external):
        model = model_of("() => (float[N] y) { y = Cast<to = 1>(w) }")
        if tensor is listed:
            model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
            model.graph.value_info.append(helper.make_tensor_value_info("w", code, tensor.dims))
        else:
            model.graph.initializer.append(tensor)
        assert_same_values(loaded(model, file=data)()[0], numpy_helper.to_array(raw).astype("f4"))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (
            "(float[2] x) => (float[2] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }",
            "QuantizeLinear",
        ),
        ("(float[2] x) => (float[2] y) { q = CastLike(x, z) y = Cast<to = 1>(q) }", "CastLike"),
        ("(float[2] x) => (float[2] x, int4 z) {}", "as an output"),
    ],
)
def test_what_would_give_such_a_type_is_refused(text, named):
    with pytest.raises(errors.InvalidGraph, match=f"INT4 .*{named}"):
        loaded(model_of(text, s=np.float32(1), z=random_codes(np.random.default_rng(0), "int4")))


@pytest.mark.parametrize("dims", [[5], [2**40, 2**40], [-1, -4]])
def test_a_tensor_with_other_bytes_than_its_shape_needs_is_refused(dims):
    model = model_of("() => (float[N] y) { y = Cast<to = 1>(w) }")
    model.graph.initializer.add(name="w", data_type=onnx.TensorProto.INT4, dims=dims, raw_data=b"ab")
    with pytest.raises(errors.TensorOpsError) as caught:
        loaded(model)()
    assert caught.value.status < 500


@pytest.mark.parametrize(
    ("name", "size", "is_turned", "target"),
    [
        ("int4", 32, False, None),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("uint4", 16, True, Widest(host().cpu, f"{host().features},")),
                ("int8", 256, False, None),
                ("float8_e4m3fn", 32, False, None),
                ("float4_e2m1fn", 32, True, None),
            ]
        ),
    ],
)
def test_dequantised_weights_stay_packed_and_give_the_bits_of_floats(name, size, is_turned, target):
    rng, engine, kept = np.random.default_rng(0), compiling_engine(target), CountedWeights()
    codes, scales = random_codes(rng, name, 768, 59), rng.random((768 // size, 59), "f4")
    zeros = random_codes(rng, name, *scales.shape) if "int" in name else np.zeros(scales.shape, codes.dtype)
    floats = (codes.astype("f4") - zeros.astype("f4").repeat(size, 0)) * scales.repeat(size, 0)
    text = DEQUANTIZED.format(int(is_turned), size, "Gemm<transB = 1>(x, w)" if is_turned else "MatMul(x, w)")
    given = {key: x.T if is_turned else x for key, x in zip("qsz", (codes, scales, zeros), strict=True)}
    model = loaded(model_of(text, **given), engine, kept)
    for rows in (1, 13):
        x = rng.standard_normal((rows, 768), "f4")
        assert_same_bits(model(x=x)[0], run(REFERENCE, "matmul", x, floats))
    assert 0 < kept.nbytes < 1.2 * codes.size if "int" in name else kept.nbytes <= 2 * scales.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_mat_mul_n_bits_keeps_no_floats_of_its_weights(bits):
    rng, kept, attrs = np.random.default_rng(0), CountedWeights(), {"K": 600, "N": 400, "bits": bits, "block_size": 32}
    b, zeros = (random_codes(rng, "uint8", 400, *shape) for shape in ((19, 4 * bits), (-(-19 * bits // 8),)))
    scales, x = rng.random((400, 19), "f4"), rng.standard_normal((7, 600), "f4")
    listed = ", ".join(f"{name} = {value}" for name, value in attrs.items())
    text = f"(float[M, 600] x) => (float[M, 400] y) {{ y = com.microsoft.MatMulNBits<{listed}>(x, b, s, z) }}"
    model = loaded(model_of(text, b=b, s=scales, z=zeros), compiling_engine(), kept)
    assert_same_bits(model(x=x)[0], run(REFERENCE, "ort.MatMulNBits", x, b, scales, zeros, **attrs))
    assert kept.nbytes <= 416 * 19 * (8 + 4 * max(bits, 4))
    assert model.plan(x=x).most_bytes < b.nbytes


def test_half_floats_of_4_bit_weights_are_not_kept():
    rng = np.random.default_rng(0)
    text = "(float16[M, 128] x) => (float16[M, 128] y) { w = Cast<to = 10>(q) y = MatMul(x, w) }"
    model = loaded(model_of(text, q=random_codes(rng, "int4", 128, 128)))
    assert model.plan(x=np.ones((2, 128), "f2")).weight_bytes == 128 * 128 // 2

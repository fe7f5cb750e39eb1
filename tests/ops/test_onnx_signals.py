"""What ONNX's node tests leave out of the transforms, the regions and the packed formats."""

import numpy as np
import onnx
import pytest
from onnx import defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from support.engines import ProgramRunner, call_of, run
from tensorops.ops.dialects.onnx import gguf
from tensorops.ops.importers import definition_of
from tensorops.schemas import errors


def parts(z):
    return np.stack([z.real, z.imag], -1)


@pytest.mark.parametrize("length", [1, 131, 400, pytest.param(2 * 131, marks=pytest.mark.slow)])
def test_a_dft_of_any_length_is_numpy_s(reference, length):
    z = np.random.default_rng(0).standard_normal((2, length, 2)) @ [1, 1j]
    for given, attrs, expected in (
        (parts(z), {}, parts(np.fft.fft(z))),
        (z.real[..., None], {"onesided": 1}, parts(np.fft.rfft(z.real))),
        (parts(z), {"onesided": 1, "inverse": 1}, np.fft.irfft(z, length)[..., None]),
    ):
        np.testing.assert_allclose(run(reference, "onnx.DFT", given, length, **attrs), expected, 0, 1e-11, strict=True)


@pytest.mark.parametrize("length", [2**18, pytest.param(100_003, marks=pytest.mark.slow)])
def test_a_long_dft_is_not_quadratic(tuned, length):
    plan = tuned.prepare(call_of(tuned, "onnx.DFT", np.zeros((1, length, 1), np.float32))).plan
    assert plan.work < length**2 / 10
    assert plan.most_bytes < 1000 * length


def test_a_singular_matrix_has_the_determinant_0(tuned):
    matrices = np.float32([[[0, 1], [0, 2]], [[1, 2], [2, 4]], [[0, 1], [1, 0]]])
    assert run(tuned, "onnx.Det", matrices).tolist() == [0, 0, -1]


def test_a_point_that_is_nan_or_infinite_is_outside_the_image(tuned):
    grid = np.float32([[[[np.nan, 0], [np.inf, 0], [0, -1e30], [0, 0]]]])
    assert run(tuned, "onnx.GridSample", np.ones((1, 1, 2, 2), np.float32), grid).ravel().tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(("right", "image", "named"), [(1e9, 0, "sampling_ratio"), (1, 1, "batch_indices")])
def test_a_region_that_is_huge_or_in_no_image_is_refused(tuned, right, image, named):
    with pytest.raises(errors.InvalidValue, match=named):
        run(tuned, "onnx.RoiAlign", np.ones((1, 1, 2, 2), np.float32), np.float32([[0, 0, right, 1]]), [image])


@pytest.mark.parametrize("name", gguf._FORMATS)
@pytest.mark.skipif(not defs.has("DequantizePacked"), reason="needs the reference of onnx 1.24")
def test_packed_blocks_are_decoded_as_by_onnx_s_reference(reference, name):
    elements, nbytes, _ = gguf._FORMATS[name]
    x, attrs = np.random.default_rng(0).integers(0, 256, 4 * nbytes, np.uint8), {"format": name, "shape": [4, elements]}
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(helper.make_node("DequantizePacked", ["x"], ["y"], **attrs)).run(
            None, {"x": x}
        )
    np.testing.assert_array_equal(run(reference, "onnx.DequantizePacked", x, **attrs), expected, strict=True)


def with_sparse_weights(engine, places, shape):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]> g () => (float[2, 2] y) { y = Neg(w) }')
    tensors = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.int64(places))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*tensors, shape))
    return ProgramRunner(engine, **definition_of(model.SerializeToString(), {}, engine.limits))


def test_a_sparse_initializer_has_flat_positions_or_coordinates(tuned):
    for places in ([1, 2], [[0, 1], [1, 0]]):
        assert with_sparse_weights(tuned, places, [2, 2])()[0].tolist() == [[0, -5], [-7, 0]]
    with pytest.raises(errors.InvalidTensor):
        with_sparse_weights(tuned, [1, 4], [2, 2])
    with pytest.raises(errors.LimitExceeded):
        with_sparse_weights(tuned, [1, 2], [2**30, 2**30])

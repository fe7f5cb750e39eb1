import shutil

import pytest

from support.cuda import StandIn, as_cupy, for_sm_90, lacking, real_nvrtc
from support.engines import engine_with
from tensorops.errors import DeviceUnavailable


def _require_a_compiler():
    if not shutil.which("g++"):
        lacking("needs g++")


@pytest.fixture
def stand_in():
    """Two GPUs that are really the host."""
    _require_a_compiler()
    with as_cupy(StandIn()) as cupy:
        yield cupy


@pytest.fixture
def nvrtc():
    return real_nvrtc() or lacking("needs NVRTC; .ci/check-cuda installs it")


@pytest.fixture(
    params=[pytest.param("host", marks=pytest.mark.cuda_compile), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def engine(request):
    """An engine with a cuda:0: a real one, or the stand-in, all of whose kernels NVRTC must then compile too."""
    if request.param == "gpu":
        engine = engine_with(backend="reference")
        try:
            engine.devices.require("cuda:0")
        except DeviceUnavailable as error:
            lacking(f"needs a GPU: {error.detail}")
        yield engine
        return
    request.getfixturevalue("nvrtc")
    cupy = request.getfixturevalue("stand_in")
    yield engine_with(backend="reference")
    assert cupy.launches["cuda:0"]
    assert all(for_sm_90(source).startswith(b"\x7fELF") for source in cupy.sources)

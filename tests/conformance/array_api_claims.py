"""The pytest plugin of `make test-array-api`: runs data-apis/array-api-tests on what `tensorops.array_api` claims."""

import builtins
import importlib
import os
import re
from unittest import mock

import pytest

EXCLUDED = {
    "no complex dtypes": r"test_unary\[.*(real|imag)\(x_i\)",
    "no fft": r"test_fft\.py|\[fft-|\[fft\.",
    "no linalg": r"test_has_names\[linalg-|\[linalg\.",
    "floor division with one infinity follows Python and NumPy, as the standard allows": (
        r"\[(floor_divide|__i?floordiv__)\((x1_i is .infinity and isfinite\(x2_i\)"
        r"|isfinite\(x1_i\) and x1_i (> 0 and x2_i is -|< 0 and x2_i is \+)infinity)"
    ),
}

os.environ["ARRAY_API_TESTS_MODULE"] = "tensorops.array_api"
os.environ["ARRAY_API_TESTS_SKIP_DTYPES"] = "complex64,complex128"


def _max_of_any_list(*arguments, real=max, **keywords):
    return (None,) if arguments == ([],) else real(*arguments, **keywords)


# On import, the suite looks for the widest complex dtype, and fails if there is none.
with mock.patch.object(builtins, "max", _max_of_any_list):
    importlib.import_module("array_api_tests.dtype_helpers")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for reason, pattern in EXCLUDED.items():
            if re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.skip(reason=reason))

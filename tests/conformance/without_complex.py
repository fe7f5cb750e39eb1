"""A pytest plugin for data-apis/array-api-tests, which since March 2026 cannot be imported with no complex dtype."""

import builtins
import importlib
from unittest import mock

_max = max


def _max_of_any_list(*arguments, **keywords):
    return (None,) if arguments == ([],) else _max(*arguments, **keywords)


with mock.patch.object(builtins, "max", _max_of_any_list):  # It looks for the widest of them.
    importlib.import_module("array_api_tests.dtype_helpers")

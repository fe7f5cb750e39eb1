"""Functions from array-api-extra, unchanged, against themselves on NumPy's arrays."""

import array_api_extra as xpx
import numpy as np
import pytest

import tensorops.array_api as xp
from support.tensors import assert_close

X = np.random.default_rng(0).normal(size=(3, 5))
ODD = np.array([[1.5, np.nan, -np.inf], [0.0, np.inf, -2.5]])
IDS, OTHERS = np.array([4, 1, 1, 0, 4, 2]), np.array([1, 7, 2])

CASES = {
    "apply_where": (lambda x: xpx.apply_where(x > 0, x, lambda y: y**0.5, lambda y: -y), X),
    "at": (lambda x: xpx.at(xpx.at(x, x > 0).set(1.0, copy=True))[1:, ::2].multiply(3, copy=True), X),
    "atleast_nd": (lambda x: xpx.atleast_nd(x, ndim=4), X),
    "cov": (xpx.cov, X),
    "create_diagonal": (lambda x: xpx.create_diagonal(x, offset=-1), X),
    "deg2rad": (xpx.deg2rad, X),
    "isclose": (lambda a, b: xpx.isclose(a, b, equal_nan=True), ODD, ODD * [1, 1, -1]),
    "isin": (xpx.isin, IDS, OTHERS),
    "kron": (xpx.kron, X, X[:2, :2]),
    "nan_to_num": (xpx.nan_to_num, ODD),
    "nanmax": (lambda x: xpx.nanmax(x, axis=1), ODD),
    "nansum": (lambda x: xpx.nansum(x, axis=0), ODD),
    "nunique": (xpx.nunique, IDS),
    "one_hot": (lambda x: xpx.one_hot(x, 5), IDS),
    "pad": (lambda x: xpx.pad(x, (1, 2), constant_values=7), X),
    "partition": (lambda x: xpx.partition(x, 2)[:, 2], X),
    "searchsorted": (xpx.searchsorted, np.sort(X), X[::-1]),
    "setdiff1d": (xpx.setdiff1d, IDS, OTHERS),
    "sinc": (xpx.sinc, X),
    "union1d": (xpx.union1d, IDS, OTHERS),
}


@pytest.mark.parametrize("name", CASES)
def test_in_process(name):
    function, *operands = CASES[name]
    result = function(*map(xp.asarray, operands))
    assert type(result) is xp.Array
    assert_close(np.asarray(result), np.asarray(function(*operands)))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_on_resident_tensors(client, name):
    function, *operands = CASES[name]
    names = [f"extra{place}" for place in range(len(operands))]
    for each in zip(names, operands, strict=True):
        client.put_tensor(*each)
    assert_close(np.asarray(function(*map(client.array, names))), np.asarray(function(*operands)))
    for each in names:
        client.delete_tensor(each)

"""The multipart/form-data reader."""

import httpx
import numpy as np
import pytest

from support.tensors import assert_same_bits, npy_bytes
from tensorops import errors
from tensorops.schemas.limits import Limits
from tensorops.service.http import multipart
from tensorops.service.jobs.files.library_arrays import read_content

TYPE = "multipart/form-data; boundary=b"
FORM = b'--b\r\ncontent-disposition: form-data; name="x"\r\n\r\n[1]\r\n--b--\r\n'


def test_files_and_fields_of_any_size_keep_their_order():
    x = np.arange(300_000)
    files = [("a", ("a.npy", npy_bytes(x))), ("a", (None, npy_bytes(-x))), ("größe", ("b.json", b"2"))]
    body = httpx.Request("POST", "http://localhost", files=files, headers={"content-type": TYPE}).read()
    inputs = multipart.decode(TYPE, read_content, body, Limits())["inputs"]
    assert_same_bits(np.stack(inputs["a"]), np.stack([x, -x]))
    assert inputs["größe"] == 2
    with pytest.raises(errors.LimitExceeded, match="at least 3 parts"):
        multipart.decode(TYPE, read_content, body, Limits(max_nodes=2))


@pytest.mark.parametrize(
    ("body", "content_type", "said"),
    [
        (FORM[:-6], TYPE, "cut short"),
        (b"[1]", TYPE, "damaged"),
        (FORM, "multipart/form-data", "no boundary"),
        (FORM.replace(b'; name="x"', b""), TYPE, "no name"),
        (FORM.replace(b'"x"', b'""'), TYPE, "no name"),
    ],
)
def test_malformed_forms(body, content_type, said):
    assert multipart.decode(TYPE, read_content, FORM, Limits()) == {"inputs": {"x": [1]}}
    with pytest.raises(errors.MalformedBody, match=said):
        multipart.decode(content_type, read_content, body, Limits())

"""Files of any format in uploads, as multipart inputs and on the command line."""

import io
import json

import numpy as np
import pytest

from support.servers import in_process, refusal
from tensorops.service.cli import main

h5py = pytest.importorskip("h5py")

WANTED = [0.5, 1.0]


@pytest.fixture(scope="module")
def content():
    with h5py.File(stream := io.BytesIO(), "w", userblock_size=512) as file:
        file["g/t"] = np.array([1, 2], ">i2")
        file["g/t"].attrs["scale_factor"] = 0.5
        file.create_dataset("large", (600_000,), "u1")
        file.create_dataset("huge", (2**40,), "u1", chunks=(2**10,))
    return stream.getvalue()


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with in_process(data_dir=tmp_path_factory.mktemp("files"), max_body_bytes=10**6) as opened:
        yield opened


@pytest.mark.parametrize("media_type", ["application/x-netcdf", "application/octet-stream", ""])
def test_an_upload(http, content, media_type):
    def put(query, body=content):
        return http.put(f"/v1/tensors/t{query}", content=body, headers={"content-type": media_type})

    assert put("?array=g/t").status_code == 200
    assert http.get("/v1/tensors/t").json()["data"] == WANTED
    assert "?array=" in refusal(put(""), "invalid_tensor")
    assert "decodes to" in refusal(put("?array=huge"), "limit_exceeded")
    assert "an image's colours" in refusal(put("?array=g/t&mode=RGB"), "invalid_request")
    assert "damaged" in refusal(put("?array=g/t", content[:-9]), "invalid_tensor")
    assert "file" in refusal(put("?array=g/t", b"[1]"))


def test_multipart(http, content):
    def run(**inputs):
        spec = json.dumps({"expr": " + ".join(inputs), "inputs": inputs})
        return http.post("/v1/run", files={**dict.fromkeys(inputs, ("a.nc", content)), "spec": (None, spec)})

    assert run(x={"array": "g/t"}).json()["outputs"][0]["data"] == WANTED
    assert "name one in the part spec" in refusal(run(x={}), "invalid_tensor")
    assert "both a part and in spec" in refusal(run(x=[1]), "invalid_request")
    assert "unpack to" in refusal(run(x={"array": "large"}, y={"array": "large"}), "limit_exceeded")


def test_the_command_line(content, tmp_path, capsys):
    (path := tmp_path / "a.nc").write_bytes(content)
    assert main(["eval", "x", f"x={path}:g/t", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["data"] == WANTED
    assert main(["eval", "x", f"x={path}"]) == 1
    assert "adding :NAME" in capsys.readouterr().err

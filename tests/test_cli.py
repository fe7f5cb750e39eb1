"""The command line, and the files that it reads."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from support.servers import free_port
from support.tensors import assert_same_bits
from tensorops.ops.machine import usable_cores, usable_memory
from tensorops.service.cli import files, main
from tensorops.service.settings import read_settings_file

X = np.array([[1.5, -2], [3, 4]], np.float32)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)

    def command(*arguments, exits=0):
        assert main(list(map(str, arguments))) == exits, capsys.readouterr()
        out, err = capsys.readouterr()
        return err if exits else out

    return command


@pytest.fixture(params=["in process", "over HTTP"])
def where(request):
    return [] if request.param == "in process" else ["--url", request.getfixturevalue("server").url]


def test_call_and_eval(run, where):
    assert (
        run("call", "tflite.select", "[true, false]", "x.npy", "0", *where)
        == "output: float32 [2, 2]\n 1.5  -2.0\n 0.0   0.0\n"
    )
    assert json.loads(run("call", "sum", "x=x.npy", "-a", "axis=0", "--json", *where))["outputs"][0]["data"] == [4.5, 2]
    run("eval", "where(x > 0, x, a)", "x=x.npy", "a=-1", "-o", "x.npy", *where)
    assert np.load("x.npy").tolist() == [[1.5, -1], [3, 4]]
    assert run("call", "maximum", "--json", "-inf", "-1e3", *where).count("-1000.0") == 1
    assert "dtype_mismatch: onnx.Add" in run("call", "onnx.Add", "x.npy", "[1]", *where, exits=1)
    assert "given twice" in run("call", "sum", "x.npy", "-a", "axis=0", "-a", "axis=1", *where, exits=1)
    assert "tosa.select@1.1" in run("ops", "tosa", *where)
    assert json.loads(run("ops", "where", "--json", *where))["name"] == "numpy.where"


@pytest.mark.parametrize(
    "line", ["subtract -1e3 1 --json", "subtract -1e3 --json 1", "--json subtract -1e3 1", "--json -- subtract -1e3 1"]
)
def test_negative_operands_keep_their_order_wherever_the_flags_stand(run, line):
    assert json.loads(run("call", *line.split()))["outputs"][0]["data"] == -1001
    reply = json.loads(run("compare", "--ops", "numpy", *line.split()))
    assert reply["results"]["numpy.subtract"]["outputs"][0]["data"] == -1001


@pytest.mark.parametrize(
    "line", ["", "nothing", "jobs", "call abs 1 --nothing", "call abs -x", "jobs list 1", "eval 1 --skip-rows -1"]
)
def test_a_wrong_command_line_exits_with_2(line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())


@pytest.mark.parametrize("name", ["out.npy", "out.npz", "out.safetensors", "out.json", "out.csv"])
def test_what_it_writes_it_reads(run, name):
    run("call", "positive", "x.npy", "-o", name)
    run("call", "positive", f"{name}:float32" if "csv" in name else name, "-o", "back.npy")
    assert_same_bits(np.load("back.npy"), X)


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (np.array([[True, False]]), "true,false\n"),
        (np.array([0.1, -0.0, np.nan, -np.inf], np.float32), "0.10000000149011612\n-0.0\nnan\n-inf\n"),
        (np.array([1.125, -2.375]), "1.1250\n-2.3750\n"),
        (np.array(2**64 - 1, np.uint64), "18446744073709551615\n"),
    ],
)
def test_csv_is_written_exactly(run, tmp_path, array, text):
    np.save("a.npy", array)
    run("eval", "a", "a=a.npy", "-o", "a.csv")
    assert (tmp_path / "a.csv").read_text() == text


@pytest.mark.parametrize("name", ["file", "allow_pickle"])
def test_an_array_in_a_npz_file_may_have_any_name(run, name):
    files.write_outputs(Path("out.npz"), {name: X})
    with np.load("out.npz") as archive:
        assert_same_bits(archive[name], X)


def test_npz_files_that_hold_no_tensor(run, tmp_path):
    np.savez("objects.npz", a=np.array([{}], object))
    assert "invalid_tensor: objects.npz" in run("call", "abs", "objects.npz", exits=1)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "objects.npz").read_bytes()[:-30])
    assert "damaged" in run("call", "abs", "cut.npz", exits=1)
    with zipfile.ZipFile("book.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    assert "save as CSV" in run("call", "abs", "book.xlsx", exits=1)


def test_a_zip_file_s_other_members_are_ignored(run):
    np.savez("a.npz", a=X)
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("a", "notes")
    run("call", "positive", "a.npz", "-o", "back.npy")
    assert_same_bits(np.load("back.npy"), X)


def test_files_of_several_arrays(run):
    np.savez_compressed("two.npz", a=X, b=-X)
    safetensors.numpy.save_file({"a": X, "b": -X}, "two.safetensors")
    for file in ("two.npz", "two.safetensors"):
        assert "'a' and 'b'" in run("call", "abs", file, exits=1)
        assert json.loads(run("call", "add", f"{file}:a", f"{file}:b", "--json"))["outputs"][0]["data"] == [
            [0, 0],
            [0, 0],
        ]
    assert ".npz" in run("call", "top_k", "x.npy", "-a", "k=1", "-o", "top.npy", exits=1)
    assert "no such file" in run("call", "abs", "missing.npy", exits=1)


def test_one_tensor_of_a_safetensors_file_that_has_other_dtypes(run, tmp_path):
    entries = {
        "weight": {"dtype": "F8_E4M3", "shape": [3], "data_offsets": [0, 3]},
        "scale": {"dtype": "F32", "shape": [2, 2], "data_offsets": [3, 19]},
    }
    header = json.dumps(entries).encode()
    content = len(header).to_bytes(8, "little") + header + b"888" + X.tobytes()
    (tmp_path / "m.safetensors").write_bytes(content)
    run("call", "positive", "m.safetensors:scale", "-o", "back.npy")
    assert_same_bits(np.load("back.npy"), X)
    assert "'F8_E4M3' is not supported" in run("call", "positive", "m.safetensors:weight", exits=1)
    (tmp_path / "m.safetensors").write_bytes(content[:-1])
    assert "but it has" in run("call", "positive", "m.safetensors:scale", exits=1)


def test_tensors_programs_and_jobs(run, server, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSOROPS_URL", server.url)
    run("tensors", "put", "cli", "x.npy")
    assert "in cli, version" in run("call", "add_", "ref:cli", "1")
    assert "float32" in run("tensors", "list")
    assert run("tensors", "get", "cli", "--slice", "1,:") == "cli: float32 [2]\n4.0  5.0\n"
    assert '"data":[[2.5,-1.0]' in (run("tensors", "swap", "cli", "0", "--json"))
    run("tensors", "delete", "cli")
    assert "not_found" in run("tensors", "get", "cli", exits=1)

    (tmp_path / "twice.json").write_text('{"expr": "x + x"}', encoding="utf-16")
    run("programs", "put", "twice", "twice.json")
    assert "twice" in run("programs", "list")
    assert run("programs", "run", "twice", "[4]").endswith("8\n")
    run("programs", "delete", "twice")

    (tmp_path / "job.json").write_text('[{"op": "add", "inputs": [1, 2]}, {"op": "take", "inputs": [[1], 7]}]')
    job = run("jobs", "submit", "job.json").strip()
    run("jobs", "watch", job, exits=1)
    assert "item 1: invalid_value" in run("jobs", "results", job, exits=1)
    assert run("jobs", "results", job, 0).endswith("3\n")
    assert "failed" in run("jobs", "cancel", job)
    assert job in run("jobs", "list")
    run("jobs", "delete", job)
    assert "unavailable" in run("jobs", "list", "--url", f"http://127.0.0.1:{free_port()}", exits=3)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-P", "-X", "importtime", "-m", "tensorops.service", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "argparse" in imported
    assert not {"numpy", "pydantic", "httpx"} & set(imported)


def test_settings_files(tmp_path, capsys):
    path = tmp_path / "settings"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_bytes('# ours\r\nexport TENSOROPS_PORT = "9000"\r\n\r\ntensorops_ipus=2 # two\r\n'.encode(encoding))
        assert read_settings_file(path) == {"port": "9000", "ipus": "2"}
    for text, said in [
        ("\n\nTENSOROPS_PROT=1", "line 3: there is no setting 'TENSOROPS_PROT'; did you mean port"),
        ("TENSOROPS_DATABASE_URL=hunter2", "TENSOROPS_DATABASE_URL"),
    ]:
        path.write_text(text)
        with pytest.raises(SystemExit, match="2"):
            main(["serve", "--settings", str(path)])
        assert said in (message := capsys.readouterr().err)
        assert "hunter2" not in message


@pytest.mark.parametrize(
    "contents",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            "sys/fs/cgroup/a/cpu.max": "150000 100000",
            "sys/fs/cgroup/a/b/memory.max": "4096",
        },
        {
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "4096",
        },
    ],
)
def test_a_container_s_quotas_bound_the_defaults(tmp_path, contents):
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (1, 4096)

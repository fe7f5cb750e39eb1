"""When kernels are compiled, who waits for that, and what happens when it fails."""

import asyncio
import math
import multiprocessing
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from support.engines import compiling_engine, engine_with, evaluate
from support.servers import wait_for
from support.tensors import assert_same_bits
from tensorops.ops.backends.cpu import compiler, kernel_cache, permissions
from tensorops.ops.backends.cpu.codegen.elementwise import can_compile
from tensorops.ops.backends.cpu.compiler import Compiler, Spec
from tensorops.ops.backends.cpu.kernel_cache import HUGE_WORK, KernelCache
from tensorops.ops.backends.cpu.target import IS_X86, Target
from tensorops.ops.cancellation import Abandoned, within
from tensorops.ops.ir.primitives import Elementwise
from tensorops.schemas.dtypes import DType

X = np.arange(kernel_cache.HOT_WORK // 2, dtype=np.float32)


def chain(engine, expr="where(x * y > z, (x - y) * z, x - z)"):
    return evaluate(engine, expr, x=X, y=X, z=7)[0]


def nothing(f, number=0):
    """The simplest kernel."""


def invalid(f):
    f.line("this is no instruction")


def fatal(f):
    """LLVM aborts on an intrinsic of another architecture."""
    f.call("llvm.nvvm.read.ptx.sreg.tid.x", [], "i32")
    f.store(f.frame, f.call("llvm.nvvm.read.ptx.sreg.tid.x", [], "i32"))


def unrenderable(f):
    raise ValueError


def cache_in(folder, outcomes=None):
    return KernelCache(folder, 10, (outcomes if outcomes is not None else []).append)


def test_a_hot_graph_is_compiled_and_kept(tmp_path):
    engine = engine_with(cache_dir=tmp_path, threads=1)
    cold = chain(engine)
    engine.backend.kernels.load_all([])
    before = len(engine.backend.kernels)
    chain(engine)
    engine.backend.kernels.load_all([])
    assert len(engine.backend.kernels) == before + 1
    assert_same_bits(chain(engine), cold)

    restarted = engine_with(cache_dir=tmp_path, threads=1)
    assert_same_bits(chain(restarted), cold)
    assert len(restarted.backend.kernels) == 1


def test_kernels_are_keyed_on_structure_not_on_sizes_or_constants():
    engine = compiling_engine()
    counts = []
    for shape in ((300, 1000), (7, 31, 4001), (2, 555)):
        evaluate(engine, f"softmax(x * {shape[0]} + 0.5)", x=np.ones(shape, "f4"))
        counts.append(len(engine.backend.kernels))
    assert len(set(counts)) == 1


def test_past_the_cap_a_kernel_is_freed_with_the_last_plan_that_holds_it(tmp_path):
    cache = KernelCache(tmp_path, 2, lambda outcome: None)
    held = []
    for spec in (Spec(nothing, (number,)) for number in range(4)):
        cache.get(spec, HUGE_WORK)
        cache.load_all([])
        held.append(cache.get(spec))
    assert len(cache) == 4
    held.clear()
    assert len(cache) == 2


def test_a_damaged_file_is_compiled_again(tmp_path):
    cache_in(tmp_path).load_all([Spec(nothing)])
    (file,) = tmp_path.rglob("*.o")
    file.write_bytes(file.read_bytes()[:-100])
    cache_in(tmp_path, outcomes := []).load_all([Spec(nothing)])
    assert outcomes == ["compiled"]


@pytest.mark.parametrize("place", ["parent", "cache", "toolchain", "file"])
@pytest.mark.parametrize("exposure", [0o777, 0o775, "another owner"])
def test_what_another_user_could_have_written_is_not_loaded(tmp_path, place, exposure, caplog):
    if os.geteuid() and exposure != 0o777:
        pytest.skip("only root can give a file away, and has no group of its own")
    cache_in(folder := tmp_path / "parent/cache").load_all([Spec(nothing)])
    (file,) = folder.rglob("*.o")
    path = {"parent": folder.parent, "cache": folder, "toolchain": file.parent, "file": file}[place]
    assert cache_in(folder).get(Spec(nothing))
    os.chown(path, 12345, -1) if exposure == "another owner" else path.chmod(exposure)
    assert cache_in(folder).get(Spec(nothing)) is None
    assert (f"could write to {path};" in caplog.text) == (place != "file")


def test_an_exposed_cache_is_not_written_but_one_below_a_sticky_folder_is(tmp_path):
    tmp_path.chmod(0o1777)
    (cache := cache_in(tmp_path)).load_all([Spec(nothing)])
    assert (len(cache), list(tmp_path.iterdir())) == (1, [])
    umask = os.umask(0)
    try:
        cache_in(tmp_path / "below/cache").load_all([Spec(nothing)])
    finally:
        os.umask(umask)
    assert cache_in(tmp_path / "below/cache").get(Spec(nothing))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make root's cache")
def test_a_cache_that_root_warmed_serves_another_user(tmp_path, monkeypatch):
    cache_in(tmp_path / "kernels").load_all([Spec(nothing)])
    assert all(path.stat().st_mode & 0o004 for path in tmp_path.rglob("*"))
    monkeypatch.setattr(os, "geteuid", lambda: 10001)
    assert cache_in(tmp_path / "kernels").get(Spec(nothing))


@pytest.mark.parametrize(
    ("name", "members", "is_exposed"), [("ada", [], False), ("ada", ["bob"], True), ("staff", [], True)]
)
def test_a_group_may_write_only_if_it_is_the_users_own(monkeypatch, name, members, is_exposed):
    monkeypatch.setattr(permissions.pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="ada", pw_gid=1000))
    monkeypatch.setattr(permissions.grp, "getgrgid", lambda _: SimpleNamespace(gr_name=name, gr_mem=members))
    assert permissions.others_can_write(SimpleNamespace(st_uid=os.geteuid(), st_gid=1000, st_mode=0o775)) == is_exposed


def test_an_unusable_folder_does_not_stop_compiling(tmp_path):
    (tmp_path / "file").touch()
    (cache := cache_in(tmp_path / "file")).load_all([Spec(nothing)])
    assert len(cache) == 1


@pytest.mark.parametrize("broken", [invalid, fatal, unrenderable])
def test_a_failed_compile_costs_only_that_kernel(tmp_path, broken, caplog):
    cache = cache_in(tmp_path, outcomes := [])
    cache.load_all([Spec(nothing, (1,)), Spec(broken), Spec(nothing, (2,))])
    assert outcomes == ["compiled", "failed", "compiled"]
    assert "compiling failed" in caplog.text


def test_numpy_goes_on_when_the_compiler_cannot_start(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "_SERVER", tmp_path / "missing.py")
    engine = engine_with(cache_dir=tmp_path)
    for _ in range(3):
        assert_same_bits(chain(engine, "x + y"), X * 2)
        engine.backend.kernels.load_all([])
    assert not len(engine.backend.kernels)


def test_a_wait_for_the_compiler_is_bounded_and_an_event_loop_has_none(tmp_path, monkeypatch):
    released, cache, specs = threading.Event(), cache_in(tmp_path), [Spec(nothing)]
    monkeypatch.setattr(Compiler, "object_code", lambda *arguments: released.wait() and b"")

    async def on_a_loop():
        return cache.wait_for(specs, 3600)

    try:
        assert cache.get(*specs, HUGE_WORK) is None
        assert not cache.wait_for(specs, 0.01)
        assert not asyncio.run(on_a_loop())
        with pytest.raises(Abandoned):
            within(0.01, cache.wait_for, specs, math.inf)
    finally:
        released.set()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_compiling_compiles_for_itself(tmp_path):
    cache = cache_in(tmp_path)
    threading.Thread(target=cache.load_all, args=[[Spec(nothing, (number,)) for number in range(30)]]).start()

    def in_the_child(number):
        cache.load_all([Spec(nothing, (-number,))])
        assert cache.get(Spec(nothing, (-number,)))

    for number in range(1, 4):
        child = multiprocessing.get_context("fork").Process(target=in_the_child, args=[number], daemon=True)
        child.start()
        child.join(30)
        assert child.exitcode == 0
    cache.load_all([])
    assert len(cache) == 30


_KILLED_SCRIPT = """
import os, signal
import numpy as np
from tensorops import ops
from tensorops.ops.local import _engine

ops.call("exp", np.ones(10**6, "f4"))
_engine().backend.kernels.load_all([])
print(_engine().backend.kernels._compiler._process.pid, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_compiler_does_not_outlive_its_parent(tmp_path):
    variables = {**os.environ, "TENSOROPS_CACHE_DIR": str(tmp_path)}
    ended = subprocess.run([sys.executable, "-P", "-c", _KILLED_SCRIPT], capture_output=True, env=variables, timeout=60)
    command_line = Path(f"/proc/{int(ended.stdout)}/cmdline")
    wait_for(lambda: not command_line.exists() or not command_line.read_bytes())


@pytest.mark.skipif(not IS_X86, reason="other processors all have it")
def test_without_hardware_for_float16_numpy_does_its_arithmetic():
    assert not can_compile(Elementwise.ADD, DType.FLOAT16, DType.FLOAT16, Target("x86-64", "+sse2"))
    x = np.random.default_rng(0).normal(size=5000).astype("f2")
    engine, plain = compiling_engine(Target("x86-64", "+sse2")), engine_with(backend="reference")
    for expr in ("x + x", "sum(exp(astype(x, float32)))", "reshape(x, [50, 100])[:, ::2] * 2"):
        assert_same_bits(*evaluate(engine, expr, x=x), *evaluate(plain, expr, x=x))
    wide = x.astype("f4").reshape(50, 100)
    assert_same_bits(*evaluate(engine, "softmax(round(x))", x=wide), *evaluate(plain, "softmax(round(x))", x=wide))

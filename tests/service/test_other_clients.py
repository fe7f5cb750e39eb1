"""KServe's and MLServer's own clients against a running server."""

import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif("CHECK_CLIENTS" not in os.environ, reason="needs the real clients; .ci/check-clients runs it")
@pytest.mark.parametrize("package", ["kserve", "mlserver"])
def test_a_real_client(server, package):
    python = HERE.parent.parent / ".tools" / package / "bin" / "python"
    command = [python, HERE / "drivers" / f"with_{package}.py", server.url]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, env={**os.environ, "no_proxy": "*"})
    assert ended.returncode == 0, ended.stderr

"""Run by .ci/check-packaging where only tensorops-client is installed: `light_installation.py URL MODEL`.

The model doubles two floats, and has external data.
"""

import importlib
import importlib.util
import pkgutil
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from tensorops import client, errors, schemas
from tensorops.schemas import codecs
from tensorops.schemas.codecs.libraries import import_with_extra

ADVICE = "needs the full package tensorops.*pip install"


def failure_of(attempt, *arguments):
    try:
        attempt(*arguments)
    except (ImportError, errors.TensorOpsError) as error:
        return error
    raise AssertionError("it did not fail")


url, model = sys.argv[1:]
assert not any(map(importlib.util.find_spec, ["fastapi", "llvmlite", "onnx", "uvicorn", "zarr"]))
assert sum(path.stat().st_size for path in Path(sys.prefix, "lib").rglob("*") if path.is_file()) < 100e6
for package in (client, schemas):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if module.name.rpartition(".")[0] == codecs.__name__:
            with suppress(errors.InvalidRequest):  # It is for a format of the extra, which only a service reads.
                import_with_extra(module.name, "These")
        else:
            importlib.import_module(module.name)

with client.Client(url, retries=40) as service:  # It may still be starting.
    assert service.evaluate("x + 1", x=np.arange(3)).tolist() == [1, 2, 3]
    assert type(failure_of(service.call, "onnx.Add", np.float32([1]), np.int8([1]))) is errors.DTypeMismatch
    service.put_program("double", model)
    assert service.run_program("double", [[1, 2]])["y"].tolist() == [2, 4]
    imports = [(exec, f"from tensorops import {name}") for name in ("ops", "array_api", "service")]
    for attempt in [*imports, (service.array, "x"), (service.put_program, "f", abs)]:
        assert re.search(ADVICE, str(failure_of(*attempt)))

command = subprocess.run([Path(sys.prefix, "bin/tensorops"), "--help"], capture_output=True, text=True)
assert command.returncode == 1
assert re.match(f"the command tensorops {ADVICE}", command.stderr), command.stderr

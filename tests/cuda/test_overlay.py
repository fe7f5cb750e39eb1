"""deploy/gpu, as far as it can be checked without a cluster."""

import subprocess
from pathlib import Path

import pytest
import yaml

from support.backing import program


@pytest.mark.slow
@pytest.mark.servers
def test_every_pod_gets_the_gpu_image_and_a_gpu():
    rendered = subprocess.check_output([program("kubectl"), "kustomize", Path(__file__).parents[2] / "deploy/gpu"])
    pods = [each["spec"]["template"]["spec"] for each in yaml.safe_load_all(rendered) if "template" in each["spec"]]
    containers = [container for pod in pods for container in pod["containers"]]
    assert [each["image"].partition(":")[0] for each in containers] == ["tensorops-gpu"]
    assert [each["resources"]["limits"]["nvidia.com/gpu"] for each in containers] == [1]

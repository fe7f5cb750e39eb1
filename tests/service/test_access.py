"""Keys, and what stands in for them on loopback."""

import re
import subprocess

import pytest

from support.servers import Server, in_process, refusal, tensorops_command
from tensorops.service.settings import read_settings_file

ADD = {"inputs": [1, 2]}
OPEN = {"/", "/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready"}


def test_every_route_that_computes_or_stores_needs_a_key_which_is_never_logged(tmp_path):
    with Server(tmp_path, api_keys="first-secret, second-secret", log_level="debug") as server:
        http = server.http
        for path, methods in http.get("/openapi.json").json()["paths"].items():
            for method in methods:
                for headers in ({}, {"authorization": "Bearer wrong-secret"}, {"authorization": "Basic first-secret"}):
                    response = http.request(method, path.replace("{", "").replace("}", ""), headers=headers)
                    assert response.status_code == (200 if path in OPEN else 401), path
        assert http.get("/v1/ops").headers["www-authenticate"] == "Bearer"
        loaded = re.findall(r'(?:src|href)="(.*?)"', http.get("/docs").text)
        assert [http.get(f"/{path}").status_code for path in loaded] == [200] * 3
        assert http.get("/docs/redoc.standalone.js").status_code == 401
        for key in ("Bearer first-secret", "bearer second-secret"):
            assert http.post(
                "/v1/ops/add", json=ADD, headers={"authorization": key, "host": "elsewhere.test"}
            ).is_success
        assert "secret" not in server.log.read_text() + http.get("/metrics").text


def test_with_no_keys_it_refuses_to_listen_beyond_loopback(tmp_path):
    ended = subprocess.run(
        tensorops_command("serve", "--host", "0.0.0.0", "--data-dir", tmp_path),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert ended.returncode == 2
    assert "TENSOROPS_API_KEYS" in ended.stderr


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "rebound.test"},
        {"host": "127.0.0.1.rebound.test:8000"},
        {"origin": "http://other.test"},
        {"origin": "null"},
        {"sec-fetch-site": "same-site"},
    ],
)
def test_with_no_keys_a_page_from_elsewhere_cannot_drive_it(http, headers):
    refusal(http.post("/v1/ops/add", json=ADD, headers=headers), "forbidden")


def test_its_own_pages_and_other_loopback_names_can(http):
    for headers in (
        {"origin": str(http.base_url).rstrip("/")},
        {"host": "localhost:1"},
        {"host": "[::1]:1"},
        {"sec-fetch-site": "same-origin"},
    ):
        assert http.post("/v1/ops/add", json=ADD, headers=headers).is_success
    assert http.get("/docs", headers={"sec-fetch-site": "cross-site"}).is_success


def test_no_auth_takes_any_host_name_but_still_no_foreign_page(tmp_path):
    with in_process(data_dir=tmp_path, no_auth=True) as http:
        assert http.post("/v1/ops/add", json=ADD, headers={"host": "tensorops.internal"}).is_success
        refusal(http.post("/v1/ops/add", json=ADD, headers={"origin": "http://other.test"}), "forbidden")


@pytest.mark.parametrize(
    "value", ["${SECRET}", '"${SECRET}"', "$SECRET", "first,${SECRET:-x}", "$(cat SECRET)", "`cat SECRET`"]
)
def test_a_variable_in_a_settings_file_never_becomes_the_key(tmp_path, value):
    (path := tmp_path / "settings").write_text(f"# keys\nTENSOROPS_API_KEYS={value}\n")
    with pytest.raises(ValueError, match="line 2: TENSOROPS_API_KEYS refers to a variable") as refused:
        read_settings_file(path)
    assert "SECRET" not in str(refused.value)


@pytest.mark.parametrize(("value", "key"), [("'${a}'", "${a}"), ("a$", "a$"), ("a$1", "a$1"), ("a # or $B", "a")])
def test_a_key_may_still_hold_a_dollar_sign(tmp_path, value, key):
    (path := tmp_path / "settings").write_text(f"\nexport TENSOROPS_API_KEYS={value}\n")
    assert read_settings_file(path) == {"api_keys": key}

"""What can be checked of deploy/ without a Docker engine or a cluster."""

import json
import os
import re
import subprocess
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import tensorops
from support.backing import is_listening, program
from support.servers import Process, free_port, in_process, refusal, wait_for
from tensorops.service.settings import Settings

DEPLOY = Path(__file__).parent.parent / "deploy"
RULES = yaml.safe_load((DEPLOY / "monitoring/alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
QUERIES = [rule["expr"] for rule in RULES] + [target["expr"] for panel in PANELS for target in panel["targets"]]


def output_of(*command, **variables):
    return subprocess.run(
        command, env={**os.environ, **variables}, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def check_alert(folder, name, series, expected):
    """The series have a value each minute. `expected` has the alerts that fire, by time."""
    test = {
        "interval": "1m",
        "input_series": [{"series": each, "values": values.strip()} for each, values in series.items()],
        "alert_rule_test": [
            {"eval_time": at, "alertname": name, "exp_alerts": fired} for at, fired in expected.items()
        ],
    }
    (folder / "test.yaml").write_text(
        yaml.dump({"rule_files": [str(DEPLOY / "monitoring/alerts.yaml")], "tests": [test]})
    )
    assert "SUCCESS" in output_of(program("promtool"), "test", "rules", folder / "test.yaml")


def labels_of_pods(manifest):
    """What a scrape job that follows the annotations gives them."""
    pod = next(yaml.safe_load_all((DEPLOY / "kubernetes" / manifest).read_text()))["spec"]["template"]["metadata"]
    assert pod["annotations"]["prometheus.io/scrape"] == "true"
    return {"job": "kubernetes-pods", "namespace": "ml"} | {re.sub(r"\W", "_", k): v for k, v in pod["labels"].items()}


def down_alert(labels):
    name = labels.get("instance") or labels.get("app_kubernetes_io_name", "tensorops")
    return {"exp_labels": labels | {"severity": "page"}, "exp_annotations": {"summary": f"{name} cannot be scraped"}}


STATIC, SINGLE, REPLICAS = {"job": "tensorops"}, *map(labels_of_pods, ["single/node.yaml", "replicas/servers.yaml"])
# A target's `up`, and its own metrics.
HEALTHY, FAILS, NEVER_STARTS = ("1x99", "1x99"), ("1x9 0x89", "1x9 stale"), ("_x10 0x89", "_")
VANISHES, REPLACES = ("1x9 stale", "1x9 stale"), ("_x11 1x88", "_x11 1x88")


def test_every_metric_that_a_rule_or_panel_names_exists(server):
    server.http.post("/v1/ops/add", json={"inputs": [1, 2]})
    exposed = {re.split("[ {]", line)[0] for line in server.http.get("/metrics").text.splitlines()}
    assert set(re.findall(r"tensorops_\w+", " ".join(QUERIES))) <= exposed


def test_every_alert_is_in_the_runbook():
    assert {rule["alert"] for rule in RULES} == set(
        re.findall(r"`(Tensorops\w+)`", (DEPLOY / "runbook.md").read_text())
    )


def test_every_variable_is_a_setting():
    text = "".join(path.read_text() for path in DEPLOY.rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert {name.lower() for name in re.findall(r"TENSOROPS_(\w+)", text)} <= Settings.model_fields.keys()


def test_the_image_is_built_and_asked_for_under_one_tag():
    built = re.findall(r"(?:-t|tag it) tensorops[-\w]*:?([\d.]*\d)?", (DEPLOY / "Dockerfile").read_text())
    composed = re.findall(r"image: tensorops:?(.*)", "".join(path.read_text() for path in DEPLOY.glob("compose/*")))
    images = [yaml.safe_load(path.read_text())["images"][0] for path in DEPLOY.glob("kubernetes/*/kustomization.yaml")]
    assert [*built, *composed, *(image["newTag"] for image in images)] == [tensorops.__version__] * 6


def test_the_shipped_probes_pass_while_the_jobs_database_is_down(tmp_path):
    shipped = (DEPLOY / "Dockerfile").read_text() + (DEPLOY / "kubernetes/replicas/servers.yaml").read_text()
    (probe,) = set(re.findall(r"/readyz[?=\w]*", shipped))
    with in_process(data_dir=tmp_path, database_url=f"postgresql://test@127.0.0.1:{free_port()}/none") as http:
        wait_for(lambda: http.get(probe).is_success)
        for path in ("/readyz", "/v1/jobs"):
            assert "database cannot be reached" in refusal(http.get(path), "unavailable")


def test_traces_reach_a_collector_under_the_caller_s_trace(tmp_path):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.extend(request.resource_spans[0].scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        with in_process(data_dir=tmp_path, otlp_endpoint=f"http://127.0.0.1:{collector.server_port}") as http:
            http.post("/v1/ops/add", json={"inputs": [1, 2]}, headers={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
    assert [span.name for span in spans] == ["read", "decode", "plan", "run", "encode", "numpy.add"]
    assert {span.trace_id.hex() for span in spans} == {"ab" * 16}


@pytest.mark.slow
@pytest.mark.servers
class TestWithTheRealTools:
    @pytest.mark.parametrize("name", ["single", "cluster"])
    def test_compose_files_render(self, name):
        secrets = dict.fromkeys(["TENSOROPS_API_KEYS", "POSTGRES_PASSWORD", "S3_SECRET"], "example")
        rendered = output_of(program("docker-compose"), "-f", DEPLOY / f"compose/{name}.yaml", "config", **secrets)
        ours = [
            service
            for service in yaml.safe_load(rendered)["services"].values()
            if service["image"].startswith("tensorops:")
        ]
        assert ours
        assert all(service["read_only"] for service in ours)
        assert len(ours) == 1 or all(service["environment"]["TENSOROPS_SHARED_STORE"] == "true" for service in ours)

    @pytest.mark.parametrize("folder", ["kubernetes/single", "kubernetes/replicas", "gpu"])
    def test_no_kustomization_spreads_unshared_state_behind_one_address(self, folder):
        objects = list(yaml.safe_load_all(output_of(program("kubectl"), "kustomize", DEPLOY / folder)))
        scaled = {each["spec"]["scaleTargetRef"]["name"] for each in objects if "scaleTargetRef" in each["spec"]}
        workloads = [each for each in objects if "template" in each["spec"]]
        assert workloads
        for each in workloads:
            (container,) = each["spec"]["template"]["spec"]["containers"]
            assert re.fullmatch(r"tensorops(-gpu)?:[\d.]+", container["image"])
            is_alone = len(workloads) == 1 == each["spec"].get("replicas") and each["metadata"]["name"] not in scaled
            is_shared = {"name": "TENSOROPS_SHARED_STORE", "value": "true"} in container.get("env", ())
            assert is_alone or is_shared or container["command"][0] == "dask"

    def test_the_alert_on_stuck_jobs_fires_while_others_come_and_go(self, tmp_path):
        series = {"tensorops_job_stalled_seconds": "0+60x70", "tensorops_job_items_waiting": "1 5 2 9 " * 18}
        fired = {
            "exp_labels": {"severity": "ticket"},
            "exp_annotations": {"summary": "A job has made no progress for an hour"},
        }
        check_alert(tmp_path, "TensoropsJobsStuck", series, {"50m": [], "65m": [fired]})

    @pytest.mark.parametrize(
        ("targets", "down"),
        [
            ([(STATIC, FAILS)], STATIC | {"instance": "0"}),
            ([(STATIC, HEALTHY), (STATIC, NEVER_STARTS)], STATIC | {"instance": "1"}),
            ([(STATIC, VANISHES)], STATIC),
            ([(SINGLE, FAILS)], SINGLE | {"instance": "0"}),
            ([(SINGLE, VANISHES), (REPLICAS, HEALTHY)], SINGLE),
            ([(SINGLE, VANISHES), (SINGLE, REPLACES)], None),
            ([(REPLICAS, HEALTHY), (REPLICAS, NEVER_STARTS)], REPLICAS | {"instance": "1"}),
            ([(REPLICAS, VANISHES), (REPLICAS, VANISHES)], REPLICAS),
            ([(REPLICAS, HEALTHY), (REPLICAS, VANISHES)], None),
            ([(REPLICAS, HEALTHY), (REPLICAS | {"app_kubernetes_io_name": "other"}, NEVER_STARTS)], None),
        ],
    )
    def test_the_alert_on_servers_that_are_down_fires_once_in_each_setup(self, tmp_path, targets, down):
        series = {}
        for number, (labels, values) in enumerate(targets):
            selector = ",".join(f'{key}="{value}"' for key, value in (labels | {"instance": number}).items())
            series |= zip((f"up{{{selector}}}", f"tensorops_memory_budget_bytes{{{selector}}}"), values, strict=True)
        fired = [down_alert(down)] if down else []
        check_alert(tmp_path, "TensoropsDown", series, {"9m": [], "11m": [], "12m": fired, "90m": fired})

    def test_it_also_fires_if_no_server_was_ever_scraped(self, tmp_path):
        check_alert(tmp_path, "TensoropsDown", {'up{job="other"}': "1x9"}, {"5m": [down_alert({})]})

    def test_prometheus_scrapes_the_service_and_runs_every_query(self, server, tmp_path):
        output_of(program("promtool"), "check", "rules", DEPLOY / "monitoring/alerts.yaml")
        job = {
            "job_name": "tensorops",
            "scrape_interval": "1s",
            "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
        }
        (tmp_path / "config.yaml").write_text(yaml.dump({"scrape_configs": [job]}))
        server.http.post("/v1/ops/negative", json={"inputs": [1]})
        port = free_port()
        command = [program("prometheus"), "--config.file=config.yaml", f"--web.listen-address=127.0.0.1:{port}"]

        def query(text):
            return httpx.get(
                f"http://127.0.0.1:{port}/api/v1/query", params={"query": text.replace("$__rate_interval", "1m")}
            )

        with Process(command, tmp_path / "log", cwd=tmp_path):
            wait_for(lambda: is_listening(port) and query("up").is_success)
            (series,) = wait_for(
                lambda: query('tensorops_requests_total{op="numpy.negative"}').json()["data"]["result"]
            )
            assert series["value"][1] == "1"
            assert all(query(text).json()["status"] == "success" for text in QUERIES)


def test_the_light_client_needs_only_what_the_full_package_does():
    light, full = (tomllib.loads((each / "pyproject.toml").read_text()) for each in (DEPLOY / "client", DEPLOY.parent))
    assert set(light["project"]["dependencies"]) < set(full["project"]["dependencies"])
    assert light["project"]["requires-python"] == full["project"]["requires-python"]

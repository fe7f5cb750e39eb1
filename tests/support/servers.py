"""Starting the service, in this process or in its own, and talking to it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import httpx
import msgpack
import uvicorn

from support.watching import family
from tensorops.service.app import create_app
from tensorops.service.keys import Allowance, Key, digest_of, editing
from tensorops.service.settings import Settings

MSGPACK = {"content-type": "application/msgpack"}


@contextlib.contextmanager
def in_process(**settings):
    """An httpx client of the application, on a thread of this process and under uvicorn's stock protocol."""
    port = free_port()
    server = uvicorn.Server(
        uvicorn.Config(create_app(Settings(**settings)), port=port, ws="none", log_config=None, proxy_headers=False)
    )
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_for(lambda: server.started)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", verify=False, timeout=60) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def serving_a_record(record, copy):
    """A copy of a data folder of tests/compatibility, with any keys file and root beside it. Calls are in `default`."""
    roots = [str(shutil.copytree(root, copy.with_name("copied root"))) for root in record.glob("root")]
    given = {"keys_file": next(record.glob("keys.json"), None), "allow_root": roots}
    with in_process(data_dir=copy, job_retention=1e10, api_keys=["default"], **given) as http:
        http.headers["authorization"] = "Bearer default"
        yield http


def teams(path, **allowances):
    """Writes a keys file in which each namespace's key is its name. Gives each one's headers."""
    with editing(path) as file:
        for name, allowance in allowances.items():
            file.keys[name] = Key(namespace=name, role="write", sha256=digest_of(name.encode()))
            file.namespaces[name] = Allowance(**allowance)
    return [{"authorization": f"Bearer {name}"} for name in allowances]


def post_msgpack(http, path, document, **headers):
    return http.post(path, content=msgpack.packb(document), headers={**MSGPACK, **headers})


def raw_request(body, path="/v1/ops/add", length=None, more=""):
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/msgpack\r\n{more}"
    return f"{head}content-length: {length or len(body)}\r\n\r\n".encode() + body


def refusal(response, code=None):
    """The detail of a well-formed error reply."""
    assert response.headers["content-type"] == "application/problem+json", response.content[:300]
    problem = response.json()
    assert problem["status"] == response.status_code != 500, problem
    assert problem["title"]
    assert code in (None, problem["code"]), problem
    return problem["detail"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=60):
    """The first true value of a condition that must come about."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


class Process:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, command, log, env=None, **options):
        self.command, self.log, self.options = [str(part) for part in command], log, options
        self.env = {**os.environ, **(env or {})}

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdout=log, stderr=log, start_new_session=True, **self.options
            )
        return self

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @contextlib.contextmanager
    def paused(self):
        """With all its descendants."""

        def send(number):
            for pid in stopped:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

        self.process.send_signal(signal.SIGSTOP)
        stopped = family(self.process.pid)
        send(signal.SIGSTOP)
        try:
            yield
        finally:
            send(signal.SIGCONT)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *exception):
        self.kill()


def tensorops_command(*arguments):
    return [sys.executable, "-P", "-m", "tensorops.service", *map(str, arguments)]


def variables(settings):
    return {f"TENSOROPS_{name.upper()}": str(value) for name, value in settings.items()}


class Server(Process):
    """`tensorops serve` on a free loopback port. Keywords are settings."""

    def __init__(self, folder, *flags, **settings):
        folder.mkdir(exist_ok=True)
        self.port, self.data_dir = free_port(), settings.pop("data_dir", folder / "data")
        self.url = f"http://127.0.0.1:{self.port}"
        command = tensorops_command("serve", "--port", self.port, "--data-dir", self.data_dir, *flags)
        super().__init__(command, folder / "server.log", {"TMPDIR": str(folder), **variables(settings)})

    def start(self, until="/readyz"):
        super().start()
        self.http = httpx.Client(base_url=self.url, verify=False, timeout=60)
        wait_for(lambda: self._answers(until))
        return self

    def kill(self):
        super().kill()
        self.http.close()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def metric(self, sample):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"tensorops_{sample}"))

    def _answers(self, path):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(path).is_success

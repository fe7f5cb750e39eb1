"""Real PostgreSQL, S3 and Dask on loopback, each started for a test and ended after it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from zarr.core.sync import sync

from support.servers import Process, free_port, wait_for


def program(name):
    """Its path. Without it a test is skipped, unless REQUIRE_SERVERS is set, as it is in CI."""
    folders = [
        Path(__file__).parents[2] / ".tools/servers/bin",
        *Path("/usr/lib/postgresql").glob("*/bin"),
        "/usr/sbin",
    ]
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    if found is None:
        (pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip)(f"{name} is not installed")
    return found


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def with_database(url, name):
    return f"{url.rpartition('/')[0]}/{name}"


class Postgres(Process):
    def __init__(self, log):
        owner = {"user": "postgres", "cwd": "/"} if os.geteuid() == 0 else {}  # It refuses to run as root.
        self.folder, self.port = tempfile.mkdtemp(), free_port()
        if owner:
            shutil.chown(self.folder, "postgres")
        subprocess.run(
            [program("initdb"), "-D", self.folder, "-U", "test", "-A", "trust", "-N"],
            check=True,
            capture_output=True,
            **owner,
        )
        super().__init__(
            [program("postgres"), "-D", self.folder, "-p", self.port, "-k", "", "-h", "127.0.0.1"], log, **owner
        )
        self.url = f"postgresql://test@127.0.0.1:{self.port}/postgres"

    def start(self):
        super().start()
        wait_for(
            lambda: (
                subprocess.run([program("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(self.port)]).returncode == 0
            )
        )
        return self

    def query(self, *statements, database="postgres"):
        """The rows of the last."""
        import psycopg

        with psycopg.connect(with_database(self.url, database), autocommit=True) as connection:
            cursor = [connection.execute(statement) for statement in statements][-1]
            return cursor.fetchall() if cursor.description else []

    def kill(self):
        """SIGQUIT, after which it recovers as from a crash. Its children have process groups of their own."""
        self.process.send_signal(3)
        self.process.wait()

    def __exit__(self, *exception):
        self.kill()
        shutil.rmtree(self.folder)


@contextlib.contextmanager
def s3(folder):
    """SeaweedFS with a bucket named `bucket`, where the AWS variables lead. Gives a file system with its `server`."""
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    flags = [
        f"-{name}.port{kind}={free_port() if kind else port}" for name, port in ports.items() for kind in ("", ".grpc")
    ]
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "test", "secretKey": "test"}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    limited = {
        "name": "limited",
        "credentials": [{"accessKey": "limited", "secretKey": "limited"}],
        "actions": [f"{action}:bucket/jobs/*" for action in ("Read", "Write", "List")],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, limited]}))
    command = [
        program("weed"),
        "server",
        "-s3",
        f"-s3.config={folder}/s3.json",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        *flags,
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=32",
        "-volume.minFreeSpace=100MiB",
    ]
    endpoint = f"http://127.0.0.1:{ports['s3']}"
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    # With credentials given, nothing looks for them elsewhere; this makes sure of it.
    variables["AWS_EC2_METADATA_DISABLED"] = "true"
    with Process(command, folder / "s3.log", cwd=folder) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        wait_for(lambda: is_listening(ports["s3"]))
        import s3fs

        fs = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        fs.mkdir("bucket")
        fs.server = server
        try:
            yield fs
        finally:
            _forget_connections(s3fs.S3FileSystem)


def _forget_connections(filesystem):
    """An instance keeps the address of the server that it first met. Nothing closes those that Zarr opened."""
    for each in filesystem._cache.values():
        if each.asynchronous and each._s3:
            sync(each._s3.close())
    filesystem.clear_instance_cache()


@contextlib.contextmanager
def pgbouncer(postgres, log, connections=1):
    """A pooler in transaction mode. Its `url` leads to the database `postgres`."""
    port = free_port()
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as config:
        config.write(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {connections}\nserver_login_retry = 1\n"
        )
        config.flush()
        Path(config.name).chmod(0o644)
        with Process([program("pgbouncer"), config.name], log, **postgres.options) as pooler:
            wait_for(lambda: is_listening(port))
            pooler.url = f"postgresql://test@127.0.0.1:{port}/postgres"
            yield pooler


@contextlib.contextmanager
def dask_cluster(folder):
    """A scheduler and two worker processes. Gives the address and the workers."""
    port = free_port()
    address, dask = f"tcp://127.0.0.1:{port}", [sys.executable, "-P", "-m", "dask"]
    quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(Process([*dask, "scheduler", "--port", port, *quiet], folder / "scheduler.log"))
        command = [*dask, "worker", address, "--nthreads", 1, "--no-nanny", "--local-directory", folder, *quiet]
        workers = [stack.enter_context(Process(command, folder / f"dask-{number}.log")) for number in range(2)]
        wait_for(lambda: all("Registered to" in worker.log.read_text() for worker in workers))
        yield address, workers

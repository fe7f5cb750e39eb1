"""Settings as people write them, in a file or a variable, and what keeps the service from starting."""

from pathlib import Path

import pytest

from tensorops.service import serve
from tensorops.service.cli import main
from tensorops.service.jobs.workers import worker
from tensorops.service.settings import Settings


@pytest.fixture
def start(tmp_path, monkeypatch, capsys):
    """The settings that a command would run with, or else what it says. Keywords are variables."""
    started = []
    monkeypatch.setattr(serve, "serve", started.append)
    monkeypatch.setattr(worker, "work", started.append)

    def run(*flags, command="serve", file=None, **variables):
        if file is not None:
            (tmp_path / "settings").write_bytes(file.encode("latin-1"))
            flags = (*flags, "--settings", str(tmp_path / "settings"))
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"TENSOROPS_{name}", value)
            try:
                main([command, *flags])
            except SystemExit:
                return capsys.readouterr().err
        return started.pop()

    return run


@pytest.mark.parametrize("name", ["API_KEYS", "KEYS_FILE"])
def test_empty_keys_never_give_an_open_server(start, name):
    assert f"{name} is empty" in start(**{name: ""})
    assert f"{name} is empty" in start("--uds", "socket", **{name: ""})
    for value in ("", '""', "''", " # to do"):
        assert f"{name} is empty" in start(file=f"TENSOROPS_{name}={value}\n")
    assert "is empty" in start(**{name: " \n"})
    assert not start("--no-auth", **{name: ""}).has_keys
    assert not start(command="worker", **{name: ""}).has_keys
    assert start(file=f"{name}=given", **{name: ""}).has_keys


@pytest.mark.parametrize("value", [",", " , ", '""', "[]", "${SECRET}", "$SECRET", "a,$(SECRET)", "a\nb"])
def test_keys_that_are_none(start, value):
    assert "TENSOROPS_API_KEYS" in (said := start(API_KEYS=value))
    assert "SECRET" not in said


@pytest.mark.parametrize("name", ["API_KEY", "API_KEYZ", "API_KYES", "KEYS", "KEY_FILE", "API_TOKEN"])
def test_a_variable_that_was_meant_to_give_keys(start, name):
    assert f"TENSOROPS_{name} is set" in (said := start(**{name: "hunter2"}))
    assert "hunter2" not in said
    assert start("--no-auth", **{name: "hunter2"}).no_auth
    assert start(API_KEYS="a", **{name: "hunter2"}).has_keys


def test_a_misspelt_variable_stops_the_start_if_safety_depends_on_it(start, capsys):
    for name in ("DATADIR", "SSL_CA_CERT", "SHARED_STORAGE", "DATABASE_URI"):
        assert f"there is no setting TENSOROPS_{name}; did you mean" in start(**{name: "x"})
    assert start(PROT="1").port == 8000
    assert "did you mean PORT" in capsys.readouterr().err
    for command in ("worker", "verify"):
        assert "TENSOROPS_PORT" in (said := start(command=command, API_KEY="a", URL="b", PORT="x"))
        assert "ignoring" not in said


def test_tls_is_never_weaker_than_was_asked_for(start):
    assert "need --ssl-certfile" in start("--ssl-ca-certs", "ca.pem")
    assert "SSL_CA_CERTS is empty" in start("--ssl-certfile", "own.pem", SSL_CA_CERTS="")


@pytest.mark.parametrize("flag", ["--data-dir", "--allow-root", "--keys-file", "--object-store", "--uds", "--settings"])
def test_an_empty_path_is_not_the_current_folder(start, flag):
    assert "it is empty" in start(flag, "")


@pytest.mark.parametrize("name", ["API_KEYS", "ALLOW_ROOT"])
@pytest.mark.parametrize("value", ["['a','b']", '["a"]', "[a, b]", "('a', 'b')", "{a,b}", "a,'b'"])
def test_list_syntax_is_refused(start, name, value):
    assert "plain commas" in start(**{name: value})
    assert "plain commas" in start(file=f"{name}={value}")


def test_a_tilde_is_the_home_folder_in_every_path(start, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.delenv("TENSOROPS_CACHE_DIR")
    paths = ["UDS", "SSL_CERTFILE", "SSL_KEYFILE", "SSL_CA_CERTS", "KEYS_FILE", "DATA_DIR", "CACHE_DIR", "OBJECT_STORE"]
    given = dict.fromkeys(paths, "~/x") | {"ALLOW_ROOT": "~/x, ~", "DATABASE_URL": "sqlite:///~/x"}
    for settings in (start(**given), start(file="".join(f"{name}={value}\n" for name, value in given.items()))):
        assert {Path(getattr(settings, name.lower())) for name in paths} == {Path("/home/ada/x")}
        assert (settings.allow_root, settings.job_database) == (["/home/ada/x", "/home/ada"], Path("/home/ada/x"))


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("DATA_DIR", "~nobody-at-all/data", "no such home folder"),
        ("DATA_DIR", "$HOME/data", "nothing has expanded"),
        ("DATA_DIR", '"/data"', "no brackets or quotes"),
        ("OBJECT_STORE", "gs://bucket/jobs", "s3://BUCKET"),
        ("ALLOW_ROOT", "/data,s3:/bucket", "s3://BUCKET"),
    ],
)
def test_what_would_become_an_odd_folder_is_refused(start, name, value, said):
    assert said in start(**{name: value})


def test_a_file_that_is_empty_or_not_unicode(start):
    assert "is empty" in start(file="\n")
    assert start(file="# PORT=1").port == 8000
    assert "save the file as UTF-8" in start(file="DATA_DIR=/srv/données\n")


def test_a_variable_may_name_the_file(start, tmp_path):
    (tmp_path / "named").write_text("PORT=1\nIPUS=1")
    settings = start(SETTINGS=str(tmp_path / "named"), IPUS="2")
    assert (settings.port, settings.ipus) == (1, 2)


def test_a_child_process_gets_the_same_settings(start, monkeypatch):
    settings = start(
        "--allow-root", "/a,b", "--allow-root", "/c", file="API_KEYS='${a}, b'\nDATABASE_URL=postgres://db"
    )
    for name, value in settings.for_child().items():
        monkeypatch.setenv(name, value)
    assert Settings.from_parent() == settings
    assert [key.get_secret_value() for key in settings.api_keys] == ["${a}", "b"]

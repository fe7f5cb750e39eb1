"""`tensorops keys`: editing the keys file. A service that was given the file follows it."""

import argparse
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from tensorops.schemas.errors import Conflict, InvalidRequest, NotFound
from tensorops.schemas.messages import quote, suggestion
from tensorops.service.cli.display import Table
from tensorops.service.keys import DEFAULT_NAMESPACE, Allowance, Key, KeysFile, complaint, digest_of, editing

_KEYS = Table("keys", ["name", "namespace", "role", "max_bytes", "share", "allow_root"])


@contextmanager
def _editing(path: Path) -> Iterator[KeysFile]:
    try:
        with editing(path) as file:
            yield file
    except ValidationError as failure:
        raise InvalidRequest(complaint(failure)) from None


def add(options: argparse.Namespace) -> None:
    key = f"tops_{secrets.token_urlsafe(32)}"
    with _editing(options.keys_file) as file:
        if options.name in file.keys:
            raise Conflict(f"there is a key {quote(options.name)}; remove it first, or choose another name")
        file.keys[options.name] = Key(namespace=options.namespace, role=options.role, sha256=digest_of(key.encode()))
    print(key)
    if sys.stderr.isatty():
        print("Only its hash is stored, so it cannot be shown again.", file=sys.stderr)


def remove(options: argparse.Namespace) -> None:
    with _editing(options.keys_file) as file:
        if not file.keys.pop(options.name, None):
            raise NotFound(f"there is no key {quote(options.name)}{suggestion(options.name, file.keys)}")


def list_keys(options: argparse.Namespace) -> None:
    file = KeysFile.read(options.keys_file)
    entries = [
        {
            "name": name,
            "namespace": key.namespace,
            "role": key.role,
            **dict(file.allowance_of(key.namespace)),
        }
        for name, key in sorted(file.keys.items())
    ]
    _KEYS.print(entries, as_json=options.json)


def limit(options: argparse.Namespace) -> None:
    roots = options.allow_root and [each if "://" in each else os.path.realpath(each) for each in options.allow_root]
    given = {"max_bytes": options.max_bytes, "share": options.share, "allow_root": [] if options.no_root else roots}
    with _editing(options.keys_file) as file:
        known = {DEFAULT_NAMESPACE, *file.namespaces, *(key.namespace for key in file.keys.values())}
        if options.namespace not in known:
            raise NotFound(f"no key has the namespace {quote(options.namespace)}{suggestion(options.namespace, known)}")
        before = {} if options.reset else dict(file.namespaces.get(options.namespace, ()))
        file.namespaces[options.namespace] = Allowance(
            **before | {name: each for name, each in given.items() if each is not None}
        )

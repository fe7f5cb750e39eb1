"""Adds the files that the light distribution shares with the full one. Links would not survive a clone on Windows."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SHARED = ("client", "schemas", "src/tensorops/__init__.py", "src/tensorops/errors.py", "src/tensorops/py.typed")


class SharedSources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not Path(self.root, "PKG-INFO").exists():  # An sdist holds them already.
            repository = Path(self.root).parents[1]
            build_data["force_include"] |= {str(repository / each): f"tensorops/{Path(each).name}" for each in _SHARED}

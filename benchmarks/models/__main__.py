"""Makes one file, in the environment that its recipe names: `python -m benchmarks.models FOLDER/FILE`."""

import pkgutil
import sys
import tempfile
from pathlib import Path

from benchmarks.models import RECIPES

path = Path(sys.argv[1])
_, function, *sources = RECIPES[path.name]
path.parent.mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
    sources = [path.with_name(source) if source in RECIPES else source for source in sources]
    pkgutil.resolve_name(f"benchmarks.models.{function}")(Path(scratch, path.name), *sources)
    for made in sorted(Path(scratch).iterdir(), reverse=True):  # The weights first, so that a file is whole or absent.
        made.replace(path.with_name(made.name))

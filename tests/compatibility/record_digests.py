"""Writes the digests that `tensorops selftest` checks. A release that changes one says so in CHANGELOG.md."""

from tensorops.ops import selftest
from tensorops.ops.engine import Engine
from tensorops.ops.selftest.cases import CASES
from tensorops.ops.settings import EngineSettings

engine = Engine(EngineSettings(backend="reference"))
selftest.DIGESTS.write_text(
    "".join(f"{selftest.digest(engine, selftest.call_of(case))} {case.name}\n" for case in CASES)
)

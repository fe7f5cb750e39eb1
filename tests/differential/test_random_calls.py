"""Seeded random calls, valid and not, against the real runtimes. DIFFERENTIAL_CALLS and DIFFERENTIAL_SEED vary them."""

import os
from collections import Counter

import pytest

from support.differential import BACKED, trial
from support.runtimes import needs_runtimes

pytestmark = needs_runtimes

CALLS_PER_OP = -(-int(os.environ.get("DIFFERENTIAL_CALLS", 2000)) // len(BACKED))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", 0))


@pytest.fixture(scope="module")
def tally(request):
    counts = Counter()
    yield counts
    with request.config.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
        print(f"\n{counts.total():,} calls of {len(BACKED)} ops, seed {SEED}: {dict(counts)}")


@pytest.mark.parametrize("op", BACKED, ids=lambda op: op.name)
def test_the_runtime_agrees_but_for_its_listed_departures(tuned, runtimes, tally, op):
    trials = [trial(tuned, runtimes, op, number, SEED) for number in range(CALLS_PER_OP)]
    tally.update(each.verdict for each in trials)
    assert not [(number, each.complaint) for number, each in enumerate(trials) if each.verdict == "disagreement"]
    # A driver that always failed would agree with every refusal, and prove nothing.
    assert any(each.verdict == "equal" for each in trials)

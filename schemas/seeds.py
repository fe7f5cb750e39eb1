"""A call's seed, which fixes its random numbers."""

import hashlib
import secrets
from typing import Annotated, TypeAlias

from pydantic import Field

from tensorops.schemas.inputs import Model

HEADER = "x-tensorops-seed"

DRAWN = range(2**52, 2**52 + 2**44)
"""The seeds for calls that give none. A node's own seed goes before these, so giving one back repeats its call."""

Seed: TypeAlias = Annotated[
    Annotated[int, Field(ge=0, lt=2**53, strict=True)] | None,
    Field(description="Fixes the random numbers, on any machine. Without it one is drawn, and the reply gives it"),
]
"""JavaScript's numbers hold every one."""


class Seeded(Model):
    seed: Seed = None


def given_or_drawn(seed: int | None) -> int:
    return secrets.choice(DRAWN) if seed is None else seed


def derived(seed: int, name: str) -> int:
    """One seed of its own for each name. It counts as drawn if `seed` does."""
    seeds, digest = DRAWN if seed in DRAWN else range(DRAWN.start), hashlib.sha256(ascii((seed, name)).encode())
    return seeds[int.from_bytes(digest.digest()) % len(seeds)]

"""The size limits on a request, and their enforcement."""

import sys
from typing import Annotated

from pydantic import BaseModel, Field

from tensorops.schemas.errors import LimitExceeded

KIB, MIB, GIB = 2**10, 2**20, 2**30


class Limits(BaseModel):
    max_body_bytes: Annotated[int, Field(gt=0, description="A request body, once decompressed")] = 512 * MIB
    max_text_bytes: Annotated[int, Field(gt=0, description="The part of a body that is text or lists")] = 32 * MIB
    max_lists: Annotated[int, Field(gt=0, description="Lists and maps in one body")] = 2 * MIB
    max_result_bytes: Annotated[int, Field(gt=0, description="Results and intermediates of one call")] = GIB
    max_rank: Annotated[int, Field(gt=0, le=32, description="Axes of a tensor")] = 32
    max_nodes: Annotated[int, Field(gt=0, description="Nodes in a graph, and operands of an op")] = 1000
    max_program_nodes: Annotated[int, Field(gt=0, description="Nodes and weights in a stored program")] = 50_000

    def enforce(self, setting: str, amount: int, what: str, remedy: str = "") -> None:
        """Refuse an `amount` over the limit named `setting`. `what` has `{}` where the amount goes."""
        limit = getattr(self, setting)
        if amount > limit:
            shown = f"{amount:,}" if amount < 10**30 else "more than 10^30"
            raise LimitExceeded(
                f"{what.format(shown)}, over the limit of {limit:,} (TENSOROPS_{setting.upper()})"
                + (f"; {remedy}" if remedy else "")
            )

    def enforce_program_nodes(self, count: int) -> None:
        if count > self.max_nodes:  # What may be run may also be stored.
            self.enforce("max_program_nodes", count, "the program has at least {} nodes and weights")


TRUSTED = Limits(max_text_bytes=sys.maxsize, max_lists=sys.maxsize, max_nodes=sys.maxsize)
"""The limits for trusted data: the service's replies, a user's own files, and requests accepted earlier."""

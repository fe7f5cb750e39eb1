"""What each dialect makes of one call, and how to say the same in another dialect."""

from tensorops.ops.comparing.comparison import Comparison
from tensorops.ops.comparing.families import comparable_ops
from tensorops.ops.comparing.translation import translate

__all__ = ["Comparison", "comparable_ops", "translate"]

"""The memory that the threads of a team share, as indices of int64 words.

Words that different threads write lie 128 bytes apart, so that no two share a cache line.
"""

LINE = 16

TAKEN, SERIAL, LAST_FINISHED = range(3)
"""Whether a caller leads the team now, how many passes there have been, and when the last one ended."""

OPEN, KERNEL, FRAME, CALL, PIECE, MEMBERS = range(LINE, LINE + 6)
"""The serial number of the pass that may be joined, or 0; and what that pass is."""

INSIDE = 2 * LINE
"""How many followers may be reading the pass."""

SLOTS = 3 * LINE
"""From here on each thread has a line, the leader first."""

NEXT, END, ASLEEP, WAKE_LOCK = range(4)
"""Within a slot: what is left of its share, whether its thread sleeps, and the lock that it sleeps on."""

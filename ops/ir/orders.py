"""The orders in which every back end adds up floats. Each depends on a term's position alone.

A sum is taken in float64, in blocks of SUM_BLOCK terms. Term i of a block goes into its lane i mod LANES, and a lane
adds its terms in turn. All the lanes of all the blocks are then the leaves of one tree. Several axes are summed one at
a time, the last first.

A product's terms are taken by fused multiply-adds in turn, in runs of RUN. The runs are added in turn within blocks of
PRODUCT_BLOCK, and those are the leaves of a tree.

Every lane and every block starts from +0, so no result is -0, and zeros at the end change no bit. Threads and jobs may
cut the work at any subtree.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import TypeVar

LANES, SUM_BLOCK = 2**4, 2**10
RUN, PRODUCT_BLOCK = 2**8, 2**14

T = TypeVar("T")


def in_a_tree(combine: Callable[[T, T], T], leaves: Iterable[T]) -> T:
    """The aligned binary tree: the first leaf with the second, the third with the fourth, those two, and so on."""
    waiting: list[T] = []
    for count, node in enumerate(leaves, 1):
        while count % 2 == 0:
            node, count = combine(waiting.pop(), node), count // 2
        waiting.append(node)
    return reduce(lambda later, earlier: combine(earlier, later), reversed(waiting))

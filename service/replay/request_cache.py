"""Remembering what a body's envelope came to.

A busy caller sends the same call again and again, with other data. Every byte of such a body is the same
but for the tensors' own, and those no check ever sees. So once an envelope has been validated, checked and
planned, a later body that matches it byte for byte needs only views of its tensors.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tensorops.ops.engine import Prepared
from tensorops.ops.graphs.graph import Call, Name
from tensorops.schemas.buffers import offset_in
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.limits import KIB
from tensorops.schemas.tensors import Shape, Tensor, clean_bools
from tensorops.service.replay.reply_template import Encode, Stencil, stencil_of

LONGEST = 4 * KIB
_LARGEST_PLAN = 128 * KIB
_MOST_KEYS = 256
_PER_KEY = 4
_BOOL = DType.BOOL.numpy


@dataclass(frozen=True)
class Known:
    """What an envelope came to."""

    prepared: Prepared
    encode: Encode
    is_small: bool
    """In its body, its work and its results."""

    @cached_property
    def stencil(self) -> Stencil | None:
        return stencil_of(self.prepared, self.encode) if self.is_small else None


class _Envelope(NamedTuple):
    text: list[tuple[slice, bytes]]
    """What lies between the tensors, and where."""
    gaps: list[tuple[Name, Shape, np.dtype[Any], int]]
    """Each tensor's form, and where its bytes start."""
    fixed: dict[Name, Array]
    """The tensors that the text spells out."""
    known: Known


class Envelopes:
    """Used only from the event loop. A key must hold all else that decides the call and the reply's form."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[_Envelope]] = {}

    def recall(self, key: Hashable, body: Buffer) -> tuple[Known, dict[Name, Array]] | None:
        """With the call's inputs, as views of this body."""
        for text, gaps, fixed, known in self._by_key.get((key, len(body)), ()):
            for where, expected in text:
                if body[where] != expected:
                    break
            else:
                arrays = fixed.copy()
                for name, shape, dtype, start in gaps:
                    array = np.ndarray(shape, dtype, body, start)
                    arrays[name] = clean_bools(array) if dtype is _BOOL else array
                return known, arrays
        return None

    def remember(self, key: Hashable, body: Buffer, call: Call, known: Known) -> None:
        """The inputs that are views of the body become the envelope's gaps. Any others are a part of it."""
        gaps, fixed, taken = [], {}, []
        for name, given in call.inputs.items():
            if not isinstance(given, Tensor):
                continue
            if given.nbytes and 0 <= (start := offset_in(body, given.values)) < len(body):
                gaps.append((name, given.shape, given.dtype.numpy, start))
                taken += [start, start + given.nbytes]
            else:
                fixed[name] = given.values.copy()  # Even an empty view would pin the body.
        edges = [0, *sorted(taken), len(body)]
        spans = [slice(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
        is_small = sum(span.stop - span.start for span in spans) <= LONGEST
        if known.prepared.deciding or not (gaps and is_small and known.prepared.plan.own_bytes <= _LARGEST_PLAN):
            return
        envelope = _Envelope([(span, bytes(body[span])) for span in spans], gaps, fixed, known)
        self._by_key[key, len(body)] = [envelope, *self._by_key.pop((key, len(body)), ())][:_PER_KEY]
        if len(self._by_key) > _MOST_KEYS:
            del self._by_key[next(iter(self._by_key))]

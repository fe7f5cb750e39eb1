"""Remembering what a body's envelope came to.

A busy caller sends the same call again and again, with other data. Every byte of such a body is the same
but for the tensors' own, and those no check ever sees. So once an envelope has been validated, checked and
planned, a later body that matches it byte for byte needs only views of its tensors.
"""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from tensorops.ops.engine import NamedTensor, Prepared
from tensorops.ops.graph import Call, Name
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import KIB
from tensorops.schemas.tensors import Tensor, clean_bools

if TYPE_CHECKING:
    from tensorops.service.http.reply import Reply

Encode: TypeAlias = Callable[[list[NamedTensor]], "Reply"]

LONGEST = 4 * KIB
_LARGEST_PLAN = 128 * KIB
_MOST_KEYS = 256
_PER_KEY = 4


class Known(NamedTuple):
    call: Call
    prepared: Prepared
    encode: Encode


class _Envelope(NamedTuple):
    text: list[tuple[int, int, bytes]]
    """What lies between the tensors, and where."""
    tensors: list[tuple[Name, Tensor, int]]
    """Each one's description, and where its bytes start."""
    known: Known


class Envelopes:
    """Used only from the event loop. A key must hold all else that decides the call and the reply's form."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[_Envelope]] = {}

    def recall(self, key: Hashable, body: Buffer) -> Known | None:
        for text, tensors, (call, prepared, encode) in self._by_key.get((key, len(body)), ()):
            for start, end, expected in text:
                if body[start:end] != expected:
                    break
            else:
                inputs = dict(call.inputs)
                for name, (dtype, shape, placement, _, _), start in tensors:
                    array = np.ndarray(shape, dtype.numpy, body, start)
                    inputs[name] = Tensor(dtype, shape, placement, clean_bools(array) if dtype is DType.BOOL else array)
                return Known(Call(call.graph, inputs), prepared, encode)
        return None

    def remember(self, key: Hashable, body: Buffer, known: Known) -> None:
        """The inputs that are views of the body become the envelope's gaps. Any others are a part of it."""
        origin = np.frombuffer(body, np.uint8).ctypes.data
        inputs, tensors = dict(known.call.inputs), []
        for name, given in known.call.inputs.items():
            if (
                isinstance(given, Tensor)
                and given.nbytes
                and 0 <= (start := given.values.ctypes.data - origin) < len(body)
            ):
                inputs[name] = described = given._replace(array=None)
                tensors.append((name, described, start))
            elif isinstance(given, Tensor):
                inputs[name] = given._replace(array=given.values.copy())  # Even an empty view would pin the body.
        gaps = sorted((start, start + tensor.nbytes) for _, tensor, start in tensors)
        spans = list(zip([0, *(end for _, end in gaps)], [*(start for start, _ in gaps), len(body)], strict=True))
        if (
            not gaps
            or sum(end - start for start, end in spans) > LONGEST
            or known.prepared.plan.own_bytes > _LARGEST_PLAN
        ):
            return
        text = [(start, end, bytes(body[start:end])) for start, end in spans if start < end]
        envelope = _Envelope(text, tensors, known._replace(call=known.call._replace(inputs=inputs)))
        self._by_key[key, len(body)] = [envelope, *self._by_key.pop((key, len(body)), ())][:_PER_KEY]
        if len(self._by_key) > _MOST_KEYS:
            del self._by_key[next(iter(self._by_key))]

"""Random programs of views, assignments, looks and stores, on lazy arrays and on NumPy's. They agree, or we raise."""

import copy
import operator
import random
from collections import Counter

import numpy as np
import pytest

import tensorops.array_api as xp
from tensorops import errors
from tensorops.array_api import keeping, running

NAMES = ["random0", "random1"]


def key_for(rng, shape):
    def part(size):
        if size and rng.random() < 0.35:
            return rng.randrange(-size, size)
        return slice(rng.choice([None, None, 1]), rng.choice([None, None, -1]), rng.choice([None, None, 2, -1]))

    parts = [part(size) for size in shape[: rng.randint(0, len(shape))]]
    if rng.random() < 0.3:
        parts.insert(rng.choice([0, len(parts)]), rng.choice([None, ...]))
    return tuple(parts)


def makers(rng, like):
    """Functions of a namespace and an array, that give a view, a copy or a new value."""
    key, axis = key_for(rng, like.shape), rng.randrange(max(like.ndim, 1))
    axes, order = rng.sample(range(like.ndim), like.ndim), rng.choice("CCF")
    rows = rng.choice([size for size in (1, 2, 3, 4) if like.size % size == 0])
    shape, copies = (rows, like.size // rows), rng.choice([None, None, True])
    picks = [rng.randrange(size) for size in like.shape[axis : axis + 1] * 2 if size]
    return [
        *[lambda ns, x: x[key]] * 5,
        *[lambda ns, x: x.T, lambda ns, x: ns.permute_dims(x, axes), lambda ns, x: x.ravel(order)] * 2,
        *[lambda ns, x: x.reshape(shape, order=order), lambda ns, x: ns.reshape(x, (-1,), copy=copies)] * 2,
        lambda ns, x: x.mT,
        lambda ns, x: x.flatten(),
        lambda ns, x: x.squeeze(),
        lambda ns, x: x.copy(),
        lambda ns, x: copy.copy(x),
        lambda ns, x: np.copy(x),
        lambda ns, x: ns.asarray(x),
        lambda ns, x: ns.asarray(x, copy=True),
        lambda ns, x: x.astype(x.dtype, copy=bool(copies)),
        lambda ns, x: ns.expand_dims(x, axis=axis),
        lambda ns, x: ns.flip(x),
        lambda ns, x: ns.moveaxis(x, axis, 0),
        lambda ns, x: ns.broadcast_to(x, (2, *x.shape)),
        lambda ns, x: ns.unstack(x, axis=axis)[-1],
        lambda ns, x: next(iter(x)),
        lambda ns, x: np.array_split(x, 2, axis)[0],
        lambda ns, x: np.swapaxes(x, axis, -1),
        lambda ns, x: np.diagonal(x),
        lambda ns, x: np.rot90(x),
        lambda ns, x: np.atleast_2d(x),
        lambda ns, x: np.einsum("...ij->...ji", x),
        lambda ns, x: x[(slice(None),) * axis + (picks,)],
        lambda ns, x: x[x % 2 == 0],
        lambda ns, x: x[np.argmax(x) % len(x)],
        lambda ns, x: x[..., ns.asarray(np.argmin(x) % x.shape[-1])],
        lambda ns, x: x * 2 + 1,
        lambda ns, x: x - x.T,
        lambda ns, x: x.max(),
        lambda ns, x: x.sum(axis),
        lambda ns, x: np.where(x > 3, x, 0),
        lambda ns, x: np.cumsum(x, axis),
        lambda ns, x: np.sort(x, axis),
        lambda ns, x: np.roll(x, 1),
        lambda ns, x: np.take(x, picks, axis),
        lambda ns, x: np.stack([x, x], axis),
        lambda ns, x: np.concatenate([x, x], axis),
        lambda ns, x: ns.zeros_like(x),
        lambda ns, x: x @ x.T,
    ]


def writers(rng, like):
    """Functions of two arrays that write into the first. One that gives an array rebinds its name, as `+=` does."""
    key, number = key_for(rng, like.shape), rng.randrange(100, 160)

    def add_to_part(x, y):
        x[key] += number

    def scale_rows(x, y):
        for row in x:
            row *= 3

    return [
        *[lambda x, y: operator.setitem(x, key, number), lambda x, y: operator.iadd(x, number), add_to_part] * 3,
        scale_rows,
        lambda x, y: operator.isub(x, y),
        lambda x, y: operator.setitem(x, ..., y),
        lambda x, y: operator.setitem(x, x % 3 == 0, number),
        lambda x, y: x.fill(number) if like.ndim else None,
        lambda x, y: x.sort(),
        lambda x, y: np.add(y, number, out=x),
        lambda x, y: np.multiply(x, 2, out=x, where=x > 5),
        lambda x, y: np.clip(x, 3, number, out=x),
        lambda x, y: np.copyto(x, y),
        lambda x, y: np.put(x, [0], number),
        lambda x, y: np.putmask(x, x > 5, number),
        lambda x, y: np.fill_diagonal(x, number),
        lambda x, y: np.add.at(x, [0, 0], number) if like.flags.writeable else None,
    ]


class Program:
    def __init__(self, seed, client, outcomes):
        self.rng, self.client, self.outcomes = random.Random(seed), client, outcomes
        self.pairs, self.stored = [], {}
        for name in NAMES:
            values = np.arange(24).reshape(self.rng.choice([(4, 6), (2, 3, 4), (24,), (6, 1, 4)]))
            if client:
                client.put_tensor(name, values)
                self.stored[name] = values.copy()
                self.pairs.append((client.array(name), values))
            else:
                values = values.copy(self.rng.choice("CF"))
                self.pairs.append((xp.asarray(values.copy("K"), copy=self.rng.choice([None, None, False])), values))

    def step(self):
        actions = [self.make] * 5 + [self.write] * 4 + [self.look, self.forget] + [self.store] * bool(self.client)
        self.rng.choice(actions)(self.rng.randrange(len(self.pairs)))

    def make(self, place):
        lazy, real = self.pairs[place]
        make = self.rng.choice(makers(self.rng, real))
        try:
            expected = make(np, real)
        except (ValueError, TypeError, IndexError, AttributeError, StopIteration):
            return
        if expected.size < 200 and expected.ndim < 6 and (made := self.attempt(lambda: [make(xp, lazy)])):
            assert made[0].shape == expected.shape
            if isinstance(made[0], xp.Array):
                self.pairs.append((made[0], expected))

    def write(self, place):
        (lazy, real), (other, real_other) = self.pairs[place], self.rng.choice(self.pairs)
        write = self.rng.choice(writers(self.rng, real))
        trial = real.copy()
        if isinstance(real, np.ndarray):
            trial.flags.writeable = real.flags.writeable
        try:
            write(trial, real_other)
        except (ValueError, TypeError, IndexError, AttributeError):
            return
        if done := self.attempt(lambda: [write(lazy, other)]):
            # NumPy does not guard every assignment against an overlap with its source.
            expected = write(real, real_other.copy("K"))
            if expected is not None:
                self.pairs.append((done[0], expected))

    def look(self, place):
        lazy, real = self.pairs[place]
        assert int(xp.sum(lazy)) == real.sum()
        np.asarray(lazy.copy())[...] = -1

    def forget(self, place):
        if len(self.pairs) > 2:
            del self.pairs[place]

    def store(self, place):
        name, (lazy, real) = self.rng.choice(NAMES), self.pairs[place]
        self.client.store_array(name, lazy)
        self.stored[name] = np.array(real)

    def attempt(self, action):
        try:
            done = action()
        except (errors.TensorOpsError, TypeError, ValueError) as error:
            self.outcomes[f"raised {error}"] += 1
            return None
        self.outcomes["agreed"] += 1
        return done

    def check(self):
        for actual, (_, expected) in zip(xp.compute(*(lazy for lazy, _ in self.pairs)), self.pairs, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
        for name, expected in self.stored.items():
            np.testing.assert_array_equal(self.client.get_tensor(name), expected, strict=True)


def run_programs(seeds, client=None):
    outcomes = Counter()
    with np.errstate(over="ignore"):
        for seed in seeds:
            program = Program(seed, client, outcomes)
            try:
                for _ in range(30):
                    program.step()
                program.check()
            except Exception as error:
                error.add_note(f"with the seed {seed}")
                raise
    for name in NAMES if client else ():
        client.delete_tensor(name)
    assert outcomes["agreed"] > 0.95 * outcomes.total(), outcomes


def test_in_process():
    run_programs(range(15))


@pytest.mark.slow
def test_more_in_process():
    run_programs(range(100, 160))


@pytest.mark.slow
def test_on_resident_tensors(client):
    run_programs(range(200, 220), client)


@pytest.mark.slow
def test_on_resident_tensors_that_count_as_large(client, monkeypatch):
    for module in (keeping, running):
        monkeypatch.setattr(module, "SMALL_BYTES", 16)
    run_programs(range(300, 315), client)

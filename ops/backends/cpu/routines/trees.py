"""Walking decision trees. A row goes down several at once and without branches, so that their loads overlap."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.ir.value import Value
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits

_TREES, _ROWS = 8, 64  # in a task
_TRAFFIC = 16  # bytes that one step is worth


def routine(value: Value, limits: Limits, runtime: Runtime) -> Callable[..., Array | None]:
    (trees, rows), columns = value.shape, value.operands[0].shape[1]
    blocks, traffic = -(-rows // _ROWS), _TRAFFIC * value.size * max(value.params["depth"], 1)

    def run(*operands: Array) -> Array | None:
        if not (loaded := runtime.load(Spec(_descend), traffic)):
            return None
        dense, out = [*map(np.ascontiguousarray, operands)], buffers.empty(value.shape, value.dtype.numpy)
        loaded.launch(5, [trees, rows, columns, blocks], -(-trees // _TREES) * blocks, traffic)(*dense, out)
        return out

    return run


def _descend(f: Function) -> None:
    x, roots, splits, thresholds, out, trees, rows, columns, blocks = f.words(9)

    def index_at(address: Register) -> Register:
        return f.load(address, "i32").resize("i64", signed=True)

    for task in f.range(f.start, f.stop):
        own = [(task // blocks * _TREES + lane).min(trees - 1) for lane in range(_TREES)]
        first = task % blocks * _ROWS
        for row in f.range(first, (first + _ROWS).min(rows)):
            features, nodes = x + 8 * row * columns, [Variable(index_at(roots + 4 * tree)) for tree in own]
            for leave in f.forever():
                leave(reduce(Register.__and__, (node.value for node in nodes)) < 0)
                for node in nodes:
                    at_leaf = node.value >> 63  # It masks, since LLVM would make a branch of a select.
                    position = node.value & ~at_leaf
                    split = splits + 12 * position
                    passes = f.load(features + 8 * index_at(split), "double") >= f.load(
                        thresholds + 8 * position, "double"
                    )
                    node.value = node.value & at_leaf | index_at(split + 4 + 4 * passes.resize("i64")) & ~at_leaf
            for tree, node in zip(own, nodes, strict=True):
                f.store(out + 4 * (tree * rows + row), (~node.value).resize("i32"))

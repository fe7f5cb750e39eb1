"""XLA through `jax.jit`, with the operands already on its CPU device."""

import jax
import jax.numpy as jnp

from benchmarks.everyday import Graph
from benchmarks.harness.prepared import Prepared
from benchmarks.harness.rows import Unsupported
from benchmarks.workloads import COORDINATES, Workload

jax.config.update("jax_cpu_enable_async_dispatch", False)  # The caller waits anyway, and a handover costs time.


def new(workload: Workload) -> Prepared:
    operands = _operands(workload)
    compiled = jax.jit(workload.function(jnp))
    return Prepared(lambda: compiled(*operands).block_until_ready())


def out(workload: Workload) -> Prepared:
    """Each result is donated to the next call, which writes over it."""
    operands, function = _operands(workload), workload.function(jnp)
    compiled = jax.jit(lambda _, *arrays: function(*arrays), donate_argnums=0, keep_unused=True)
    result = jnp.zeros(workload.result.shape, workload.result.dtype)

    def call() -> jax.Array:
        nonlocal result
        result = compiled(result, *operands).block_until_ready()
        return result

    # A NumPy view of the result would keep its buffer from being donated.
    return Prepared(call, lambda array: jax.device_get(array.copy()))


def everyday(graph: Graph) -> Prepared:
    operands, compiled = _operands(graph), jax.jit(graph.function(graph.jax, jnp=jnp, lax=jax.lax, nn=jax.nn))
    return Prepared(
        lambda: jax.block_until_ready(compiled(*operands)), lambda result: jax.device_get(jax.tree.leaves(result)[0])
    )


def _operands(workload: Workload | Graph) -> list[jax.Array]:
    if workload.expr == COORDINATES:
        raise Unsupported("compiled shapes cannot depend on data")
    return [jnp.array(array) for array in workload.arrays().values()]

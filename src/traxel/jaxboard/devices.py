"""Gets arrays to the host without waiting for them. Only this module needs JAX, so it is imported once one is seen."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from traxel import capture

HostArray = npt.NDArray[Any]


def children(node: Any) -> list[tuple[str, Any]] | None:
    """Returns None for a leaf. Flax's boxes, such as `nnx.Param`, give their content no key."""
    pairs, _ = jax.tree.flatten_with_path(node, is_leaf=lambda each: each is not node)
    if pairs and not pairs[0][0]:
        return None
    named = [(jax.tree_util.keystr(path, simple=True), child) for path, child in pairs]
    is_box = len(named) == 1 and named[0][0] == "value"
    return [("", named[0][1])] if is_box else named


def copy(arrays: Sequence[jax.Array]) -> Callable[[], list[HostArray]]:
    """Queues a copy on the devices, since the next step may donate the arrays. The function returned waits for it."""
    # One replica will do, and a program over all of them would need every process to run it.
    arrays = [array if _is_whole_locally(array) else array.addressable_data(0) for array in arrays]
    groups: list[list[int]] = []
    stacks: list[jax.Array] = []
    # The caller may be under a mesh of other devices.
    try:
        no_mesh = contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    except ValueError:  # The caller is tracing, which is no loop to hold up.
        values = [np.array(array) for array in arrays]
        return lambda: values
    with no_mesh, jax.ensure_compile_time_eval():
        for together in _group((index, array.sharding) for index, array in enumerate(arrays)):
            alike = _group((index, (arrays[index].shape, arrays[index].dtype)) for index in together)
            stacks += _stack([[arrays[index] for index in group] for group in alike], 0)
            groups += alike
    return lambda: _unstack(jax.device_get(stacks), groups)


def call_back(receive: Callable[..., None], arrays: Sequence[Any], step: Any, every: int) -> None:
    """Makes the traced program call `receive(index, step, arrays)` on the host whenever `every` divides the step.

    Under `vmap` it is called for each `index` along the mapped axes. Otherwise the index is empty.
    """
    if capture.is_capturing():  # That is a second run of the program, which has its own callback.
        return

    def on_host(groups: list[list[int]], steps: Any, stacks: list[Any]) -> None:
        steps, stacks = np.array(steps), [np.array(stack) for stack in stacks]
        for index in np.ndindex(steps.shape):
            receive(index, steps[index], _unstack([stack[index] for stack in stacks], groups))

    @jax.custom_batching.custom_vmap
    def stage(steps: Any, arrays: list[Any]) -> tuple[()]:
        def send() -> None:
            groups = _group((index, jax.typeof(array)) for index, array in enumerate(arrays))
            stacks = _stack([[arrays[index] for index in group] for group in groups], steps.ndim)
            # JAX refuses to order the callbacks of a program that spans devices.
            jax.debug.callback(functools.partial(on_host, groups), steps, stacks, ordered=jax.device_count() == 1)

        is_due = [jnp.any(steps % every == 0)] if every > 1 else []
        # In `shard_map` and `pmap` each device would write the point.
        is_first = [jax.lax.axis_index(axis) == 0 for axis in jax.sharding.get_abstract_mesh().manual_axes]
        if is_due or is_first:
            jax.lax.cond(functools.reduce(jnp.logical_and, is_due + is_first), send, lambda: None)
        else:
            send()
        return ()

    # With JAX's own rule, a `cond` on mapped steps would call back at every step, and once for each index.
    @stage.def_vmap
    def stage_mapped(size: int, is_mapped: Any, *arguments: Any) -> tuple[tuple[()], tuple[()]]:
        def spread(array: Any, has_axis: bool) -> Any:
            return array if has_axis else jnp.broadcast_to(array, (size, *array.shape))

        return stage(*jax.tree.map(spread, list(arguments), list(is_mapped))), ()

    stage(*jax.lax.stop_gradient((jnp.reshape(step, ()), list(arrays))))


def wait_for_callbacks() -> None:
    jax.effects_barrier()


def _is_whole_locally(array: jax.Array) -> bool:
    return array.sharding.num_devices == 1 or not array.is_fully_replicated


def _group(keyed: Iterable[tuple[int, Hashable]]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index, key in keyed:
        groups.setdefault(key, []).append(index)
    return list(groups.values())


@functools.partial(jax.jit, static_argnums=1)
def _stack(groups: list[list[jax.Array]], axis: int) -> list[jax.Array]:
    """A transfer costs about as much for twenty numbers as for one."""
    return [jnp.stack(group, axis) for group in groups]


def _unstack(stacks: Sequence[HostArray], groups: list[list[int]]) -> list[HostArray]:
    rows = {
        index: stack[at, ...] for stack, group in zip(stacks, groups, strict=True) for at, index in enumerate(group)
    }
    return [rows[index] for index in range(len(rows))]

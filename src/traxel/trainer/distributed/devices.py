"""The devices as a mesh, and compilation for it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.seeds import KeyData
from traxel.trainer.distributed import hosts
from traxel.trainer.distributed.compiled import Capture, Compiled
from traxel.trainer.state import Learner

_AXIS = "batch"


class Devices:
    """The first `n_devices` devices of this host, or all of them; and as many of each other host, if `spans_hosts`.

    State is replicated, but for the fields that its class names in `split_fields`, which are split by rows. With
    `splits_learner`, so are a `Learner`'s weights and slots, on their longest axis. What does not divide stays whole.

    Attributes:
      capture: While it is on, it gets the gradients and sown values inside the functions that `jit` has compiled.
      splits_updates: If False, each device makes the whole of every update, and holds all that it learns from.
    """

    def __init__(self, n_devices: int | None = None, spans_hosts: bool = False, splits_learner: bool = False) -> None:
        available = jax.local_devices()
        if n_devices is not None and n_devices > len(available):
            raise UsageError(f"n_devices is {n_devices}, but JAX sees only {len(available)}. Lower it.")
        self.n_hosts = hosts.count() if spans_hosts else 1
        each = map(jax.local_devices, range(self.n_hosts)) if self.n_hosts > 1 else [available]
        self._mesh = Mesh(np.array([device for own in each for device in own[:n_devices]]), (_AXIS,))
        self.splits_learner, self.splits_updates = splits_learner, True
        self.count: int = self._mesh.size
        self.first = available[0]
        self.capture = Capture()
        self.replicated = NamedSharding(self._mesh, PartitionSpec())
        self._split = NamedSharding(self._mesh, PartitionSpec(_AXIS))

    def place(self, tree: Tree) -> Tree:
        """Puts state on the devices. Every host gives the same."""
        return jax.device_put(tree, self._shardings(tree) if self.count > 1 else self.replicated)

    def on_first(self, tree: Tree) -> Tree:
        """Returns replicated state as this host's first device has it, for code that runs there alone."""
        if self.count == 1:
            return tree
        return jax.tree.map(lambda leaf: leaf.addressable_data(0) if isinstance(leaf, jax.Array) else leaf, tree)

    def own_rows(self, n_rows: int) -> slice:
        return hosts.own_rows(n_rows) if self.n_hosts > 1 else slice(0, n_rows)

    def join_rows(self, own_rows: Tree) -> Tree:
        """Makes one batch of each host's rows."""
        if self.n_hosts == 1:
            return own_rows
        return jax.tree.map(functools.partial(jax.make_array_from_process_local_data, self._split), own_rows)

    def split_batch(self, batch: Tree) -> Tree:
        """Inside compiled code, spreads the leading axis over the devices."""
        if self.count == 1:
            return jax.tree.map(jax.numpy.asarray, batch)
        return jax.lax.with_sharding_constraint(batch, self._split if self.splits_updates else self.replicated)

    def for_learning(self, played: Tree) -> Tree:
        """Inside compiled code, hands over what split environments gave."""
        return played if self.splits_updates else jax.lax.with_sharding_constraint(played, self.replicated)

    @property
    def bytes_of_each(self) -> int | None:
        """One device's memory, or None for devices that use the host's."""
        return (self.first.memory_stats() or {}).get("bytes_limit")

    @property
    def bytes_for_learner(self) -> int | None:
        limit = self.bytes_of_each
        return limit and limit * (self.count if self.splits_learner else 1)

    def jit(self, function: Callable[..., Any], **options: Any) -> Compiled:
        """Compiles a function whose results lie as `place` would put them.

        They are never weakly typed either, so that state has the same signature whether it was
        initialized, updated or restored, and nothing compiles twice.
        """

        def with_firm_types(*args: Any) -> Tree:
            results = jax.tree.map(_drop_weak_type, function(*args))
            return jax.lax.with_sharding_constraint(results, self._shardings(results)) if self.count > 1 else results

        with_firm_types.__name__ = getattr(function, "__name__", with_firm_types.__name__)
        if self.count == 1:
            options["out_shardings"] = self.replicated
        return Compiled(with_firm_types, self.capture, **options)

    def _shardings(self, tree: Tree) -> Tree:
        def is_marked(node: Any) -> bool:
            return hasattr(node, "split_fields") or (self.splits_learner and isinstance(node, Learner))

        def of_node(node: Any) -> Tree:
            if not is_marked(node) or (getattr(node, "is_learned_from", False) and not self.splits_updates):
                return self.replicated
            split = functools.partial(self._split_along, n_axes=None if isinstance(node, Learner) else 1)
            names = getattr(node, "split_fields", ("weights", "slots"))
            whole = jax.tree.map(lambda leaf: self.replicated, node)
            return whole._replace(**{name: jax.tree.map(split, getattr(node, name)) for name in names})

        return jax.tree.map(of_node, tree, is_leaf=is_marked)

    def _split_along(self, leaf: Any, n_axes: int | None) -> NamedSharding:
        """Takes the longest among the first `n_axes` axes that divides."""
        sizes = [size * (size % self.count == 0) for size in np.shape(leaf)[:n_axes]]
        if not any(sizes):
            return self.replicated
        return NamedSharding(self._mesh, PartitionSpec(*[None] * sizes.index(max(sizes)), _AXIS))


def as_key(key_data: KeyData) -> PRNGKeyArray:
    return jax.random.wrap_key_data(jax.numpy.asarray(key_data), impl="threefry2x32")


def _drop_weak_type(leaf: Any) -> jax.Array:
    array = jax.numpy.asarray(leaf)
    return jax.lax.convert_element_type(array, array.dtype) if jax.typeof(array).weak_type else array

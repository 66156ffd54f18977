"""The local devices as a mesh, and compilation for it."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.contract import Tree
from traxel.seeds import KeyData

_YNN_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"


class Devices:
    """The first `n_devices` local devices, or all of them."""

    def __init__(self, n_devices: int | None = None) -> None:
        available = jax.local_devices()
        if n_devices is not None and n_devices > len(available):
            raise UsageError(f"n_devices is {n_devices}, but JAX sees only {len(available)}. Lower it.")
        mesh = Mesh(np.array(available[:n_devices]), ("batch",))
        self.count: int = mesh.size
        self.first = available[0]
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self._split = NamedSharding(mesh, PartitionSpec("batch"))

    def replicate(self, tree: Tree) -> Tree:
        return jax.device_put(tree, self.replicated)

    def split_batch(self, batch: Tree) -> Tree:
        """Inside compiled code, spreads the leading axis over the devices."""
        return jax.lax.with_sharding_constraint(batch, self._split)

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Compiles a function whose results are replicated.

        They are never weakly typed either, so that state has the same signature whether it was
        initialized, updated or restored, and nothing compiles twice.
        """

        def with_firm_types(*args: Any) -> Tree:
            return jax.tree.map(_drop_weak_type, function(*args))

        with_firm_types.__name__ = getattr(function, "__name__", with_firm_types.__name__)
        return jax.jit(with_firm_types, out_shardings=self.replicated, **options)


@functools.cache
def small_network_options() -> dict[str, str] | None:
    """Returns compiler options for many small updates in a loop, where YNNPACK's set-up outweighs its gain.

    The flag is experimental, so it is tried first. The user's own XLA_FLAGS win.
    """
    if jax.default_backend() != "cpu" or _YNN_FUSIONS in os.environ.get("XLA_FLAGS", ""):
        return None
    options = {_YNN_FUSIONS: ""}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options


def as_key(key_data: KeyData) -> PRNGKeyArray:
    return jax.random.wrap_key_data(jax.numpy.asarray(key_data), impl="threefry2x32")


def _drop_weak_type(leaf: Any) -> jax.Array:
    array = jax.numpy.asarray(leaf)
    return jax.lax.convert_element_type(array, array.dtype) if jax.typeof(array).weak_type else array

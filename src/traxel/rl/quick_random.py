"""Randomness for the inside of compiled loops, where on a CPU one call of Threefry costs a tenth of a small update."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, UInt32


def neighbouring_key(key: PRNGKeyArray, first: Array | int, second: Array | int) -> PRNGKeyArray:
    """Stands in for `fold_in`. Threefry gives independent numbers even for keys that are next to each other."""
    offsets = jnp.stack([jnp.asarray(offset).astype(jnp.uint32) for offset in (first, second)])
    return jax.random.wrap_key_data(jax.random.key_data(key) + offsets, impl="threefry2x32")


def quick_bits(key: PRNGKeyArray, n: int) -> UInt32[Array, " n"]:
    """Hashes a counter with the key."""
    high, low = jax.random.key_data(key)
    first = _mix(high ^ _mix(low))
    return _mix(_mix(jnp.arange(n, dtype=jnp.uint32) + first) ^ _mix(low + first))


def _mix(x: Array) -> Array:
    """MurmurHash3's finalizer: one-to-one, and each bit of the input flips each of the output half the time."""
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35)]:
        x = (x ^ (x >> shift)) * jnp.uint32(factor)
    return x ^ (x >> 16)

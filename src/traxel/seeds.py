"""Randomness addressed by (seed, purpose, counters).

No generator is carried from step to step, so there is none to save, and drawing for one purpose
(evaluation, say) can never shift the numbers of another.
"""

import hashlib
import secrets

import numpy as np
import numpy.typing as npt

KeyData = npt.NDArray[np.uint32]


def draw_seed() -> int:
    return secrets.randbits(31)


def derive_key(seed: int, purpose: str, *counters: int) -> KeyData:
    """Returns the two words of a Threefry key. It is made on the host, so it costs no device call."""
    return np.frombuffer(_digest(seed, purpose, counters), dtype="<u4")


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """Returns a 31-bit seed: the widest that every environment accepts."""
    return int.from_bytes(_digest(seed, purpose, counters), "little") >> 33


def _digest(seed: int, purpose: str, counters: tuple[int, ...]) -> bytes:
    address = "/".join(map(str, (seed, purpose, *counters)))
    return hashlib.blake2b(address.encode(), digest_size=8).digest()

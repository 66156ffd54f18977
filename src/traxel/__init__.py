"""Traxel: supervised and reinforcement learning on JAX, from gin configs or plain Python."""

from typing import TYPE_CHECKING

from traxel._lazy import lazy_exports
from traxel.errors import RunError, TraxelError, UsageError

if TYPE_CHECKING:
    from traxel import jaxboard, models, rl, supervised, trainer
    from traxel.rl.policy import load_policy
    from traxel.supervised.loading import load_model

__all__ = [
    "RunError",
    "TraxelError",
    "UsageError",
    "jaxboard",
    "load_model",
    "load_policy",
    "models",
    "rl",
    "supervised",
    "trainer",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "jaxboard": "jaxboard",
        "load_model": "supervised.loading",
        "load_policy": "rl.policy",
        "models": "models",
        "rl": "rl",
        "supervised": "supervised",
        "trainer": "trainer",
    },
)

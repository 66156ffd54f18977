"""What a traced function does beside returning its results."""

from typing import Any


def calls_the_host_for_effect(traced: Any) -> bool:
    """Whether it holds an `io_callback`. JAX keeps the classes of that one's effects private."""
    return any(type(effect).__name__ in ("IOEffect", "OrderedIOEffect") for effect in traced.jaxpr.effects)

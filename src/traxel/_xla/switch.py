"""The switch that turns every speed trick off."""

import os

from traxel.errors import UsageError

VARIABLE = "TRAXEL_PLAIN_JAX"


def is_plain_jax() -> bool:
    value = os.environ.get(VARIABLE, "0")
    if value not in ("0", "1"):
        raise UsageError(f"{VARIABLE} is {value!r}. Set it to 1 to turn the speed tricks off, or to 0, or unset it.")
    return value == "1"

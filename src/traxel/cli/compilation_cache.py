"""Turns on JAX's persistent compilation cache, so that a second start skips compiling."""

import logging
import os
from pathlib import Path

import jax

logger = logging.getLogger(__name__)


def use_compilation_cache() -> None:
    """Whatever the user set through JAX's own variables stays as it is."""
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "traxel" / "jax"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        logger.warning(
            "Cannot keep compiled programs in %s (%s). Set JAX_COMPILATION_CACHE_DIR to a writable folder.",
            *(folder, error.strerror),
        )
    else:
        jax.config.update("jax_compilation_cache_dir", str(folder))

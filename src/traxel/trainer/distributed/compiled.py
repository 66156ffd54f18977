"""A trainer's compiled functions, and a look at the gradients and sown values inside them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from traxel._xla.effects import calls_the_host_for_effect
from traxel._xla.malloc import release_compiler_memory
from traxel.capture import Key, capturing
from traxel.errors import summarize
from traxel.trainer.distributed import hosts


@dataclasses.dataclass
class Capture:
    """What a trainer's compiled functions offer while `is_on`.

    Attributes:
      offered: What they hold code for. A loop of no updates offers gradients, and gives none.
      arrays: The first of each key, on the host.
      obstacles: Why a function could not be looked into.
    """

    is_on: bool = False
    offered: set[Key] = dataclasses.field(default_factory=set)
    arrays: dict[Key, list[Any]] = dataclasses.field(default_factory=dict)
    obstacles: set[str] = dataclasses.field(default_factory=set)

    def stop(self) -> "Capture":
        """Hands over what it has, and keeps nothing."""
        taken = dataclasses.replace(self)
        self.is_on, self.offered, self.arrays, self.obstacles = False, set(), {}, set()
        return taken

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A compiled function that is traced inside another is a part of that, and no call of its own."""
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True


class Compiled:
    """Stands for `jax.jit(function, **options)`.

    While the capture is on, a second program first runs on the same arguments, and its results are dropped. Further
    results could change how XLA rounds, so training never takes that program's.
    """

    def __init__(self, function: Callable[..., Any], capture: Capture, **options: Any) -> None:
        self._jitted = jax.jit(function, **options)
        self._function, self._capture, self._options = function, capture, options
        self._obstacle: str | None = None
        self._is_new = True

    def __call__(self, *args: Any) -> Any:
        if self._capture.is_on:
            self.capture(*args)
            with self._capture.paused():
                return self(*args)
        results = self._jitted(*args)
        if self._is_new:
            self._is_new = False
            release_compiler_memory()
        return results

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_jitted"), name)

    def capture(self, *args: Any) -> None:
        """Runs the second program alone, if the capture is on and lacks something that it may give."""
        capture = self._capture
        if not capture.is_on or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
            return
        with capture.paused():
            keys = [] if self._obstacle else self._offered_keys(args)
            capture.offered.update(keys)
            if self._obstacle:
                capture.obstacles.add(self._obstacle)
            elif missing := [key for key in keys if key not in capture.arrays]:
                results = self._capturing(*args)
                have_run = hosts.fetch({key: results[key].has_run for key in missing})
                capture.arrays |= hosts.fetch({key: results[key].arrays for key in missing if have_run[key]})

    @functools.cached_property
    def _capturing(self) -> Any:
        """It leaves its arguments whole, for the real call."""
        dropped = ("donate_argnums", "donate_argnames", "out_shardings")
        options = {name: value for name, value in self._options.items() if name not in dropped}
        return jax.jit(capturing(self._function), **options)

    def _offered_keys(self, args: tuple[Any, ...]) -> list[Key]:
        try:
            traced = self._capturing.trace(*args)
        except Exception as error:  # It is no reason to stop training. If the fault is the function's, its call raises.
            self._obstacle = f"JAX cannot carry them out, as from under jax.vmap ({summarize(error)})"
            return []
        if traced.out_info and calls_the_host_for_effect(traced):
            self._obstacle = "they would take a second run of the update, which holds an io_callback"
        return list(traced.out_info)

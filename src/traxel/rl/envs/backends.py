"""The libraries whose environments have ids: which ids each opens, and what it can do."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium

from traxel.errors import UsageError, install_hint, suggest, summarize
from traxel.imports import import_env_module
from traxel.rl.envs.arguments import fail_to_make
from traxel.rl.envs.host import atari, catch
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.rl.envs.jax.gymnax_adapter import GymnaxEnv, is_gymnax
from traxel.rl.envs.jax.playground_adapter import PlaygroundEnv, is_playground
from traxel.rl.envs.jax.ports import PORT_NAMES, find_port
from traxel.settings import checks

MAX_N_HOST_ENVS = 1 << 16
ENV_BACKENDS = "auto", "compiled", "ale", "gymnasium"

Made = tuple[Any, Callable[[], Any] | None]
"""An environment, and a function that makes another if that is possible."""

gymnasium.register(catch.ENV_ID, catch.ENTRY_POINT)


class Request(NamedTuple):
    """`env_backend` is the setting, and `needs_single_envs` says that other settings need a factory of those."""

    env_id: str
    kwargs: Mapping[str, Any]
    env_backend: str
    n_envs: int
    needs_single_envs: bool

    def allows(self, env_backend: str) -> bool:
        return self.env_backend == env_backend or (self.env_backend == "auto" and not self.needs_single_envs)


class Backend(NamedTuple):
    """Every one's environments obey their seeds, and so resume exactly.

    Attributes:
      opens: Whether an id is its own.
      is_gymnasium: Whether it can give Gymnasium environments, which render, run in workers and have a spec.
      is_stock: Whether its ids name nothing but the library's own environments.
    """

    opens: Callable[[str], bool]
    make: Callable[[Request], Made]
    is_gymnasium: bool
    is_stock: bool


def _make_compiled(kind: Callable[..., CompiledEnv], request: Request) -> Made:
    return kind(request.env_id, **request.kwargs), None


def _make_atari(request: Request) -> Made:
    """ALE's threads gain nothing for one game."""
    env_id, kwargs = request.env_id, request.kwargs
    atari.register_games()
    factory: Callable[[], Any] = functools.partial(atari.make_atari, env_id, **kwargs)
    with _explaining_id(env_id, kwargs):
        is_asked_for = request.env_backend == "ale"
        if is_asked_for or (request.allows("ale") and request.n_envs > 1):
            checks.number(1, MAX_N_HOST_ENVS)("n_envs", request.n_envs)
            if options := atari.vector_options(env_id, kwargs):
                factory = functools.partial(atari.AleGames, request.n_envs, **options)
            elif is_asked_for:
                raise UsageError(
                    f"env_backend is 'ale', whose only env_kwargs are {', '.join(atari.VECTOR_OPTIONS)}. Use 'auto'."
                )
        return factory(), factory


def _make_gymnasium(request: Request) -> Made:
    env_id, kwargs = request.env_id, request.kwargs
    import_env_module(env_id)
    with _explaining_id(env_id, kwargs):
        first: Any = gymnasium.make(env_id, **kwargs)
    if request.allows("compiled") and (port := find_port(first)):
        first.close()
        return port, None
    if request.env_backend == "compiled":
        raise UsageError(
            f"{first.spec.id} has no JAX port; {PORT_NAMES} have one, when made without arguments from "
            "Gymnasium's own, unchanged class. Set env_backend to 'auto' or 'gymnasium'."
        )
    # A worker knows nothing of the ids that this process registered, so the factory holds the spec.
    spec = gymnasium.spec(first.spec.id)
    return first, functools.partial(gymnasium.make, spec, **{"disable_env_checker": True, **kwargs})


_BACKENDS = (
    Backend(is_gymnax, functools.partial(_make_compiled, GymnaxEnv), is_gymnasium=False, is_stock=True),
    Backend(is_playground, functools.partial(_make_compiled, PlaygroundEnv), is_gymnasium=False, is_stock=True),
    Backend(atari.is_atari, _make_atari, is_gymnasium=True, is_stock=True),
    Backend(lambda env_id: True, _make_gymnasium, is_gymnasium=True, is_stock=False),
)


def backend_of(env_id: str) -> Backend:
    return next(backend for backend in _BACKENDS if backend.opens(env_id))


def is_gymnasium_id(env: Any) -> bool:
    return isinstance(env, str) and backend_of(env).is_gymnasium


@contextlib.contextmanager
def _explaining_id(env_id: str, kwargs: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        extras = [extra for extra in ("box2d", "mujoco") if extra in str(error).lower()]
        fix = install_hint(extras[0]) if extras else f"{summarize(error)}."
        raise UsageError(f"The environment {env_id!r} needs a package that is missing. {fix}") from error
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        hint = suggest(env_id.rpartition(":")[2], gymnasium.registry)
        raise UsageError(
            f"Gymnasium has no environment {env_id!r}.{hint or f' {summarize(error)}.'} "
            "For one of your own, name the module that registers it: 'my_module:MyEnv-v0'."
        ) from error
    except Exception as error:
        fix = "Install what it needs." if isinstance(error, ImportError) else "Check env_kwargs and the id."
        fail_to_make(f"the environment {env_id!r}", error, fix, kwargs)

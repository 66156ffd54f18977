"""Turns whatever a user calls an environment into a compiled one or a group on the host."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import gymnasium
from gymnasium.vector import VectorEnv

from traxel.errors import UsageError, install_hint, suggest, summarize
from traxel.rl.envs import atari
from traxel.rl.envs.classic_control import TWIN_NAMES, find_twin
from traxel.rl.envs.compiled import CompiledEnv, check_compiled_env
from traxel.rl.envs.group import EnvGroup, LocalEnvs, identities_of
from traxel.rl.envs.gymnax_adapter import GymnaxEnv, is_gymnax
from traxel.rl.envs.vector import VectorEnvs
from traxel.rl.envs.workers import WorkerEnvs
from traxel.rl.spaces import check_spaces
from traxel.settings import checks
from traxel.settings.checks import Flag, Natural, OptionalCount, OptionalPositive, Settings
from traxel.settings.describe import is_plain

DEFAULT_N_ENVS = 8

# These keep physics state from one episode to the next, so only a new one replays exactly.
_NEEDS_RENEWAL = ("BipedalWalker", "CarRacing")
_NEED_A_FACTORY = ["n_workers", "new_env_per_episode"]


def check_env_kwargs(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a dict of arguments for the environment, but is {value!r}.")
    return dict(value)


@dataclasses.dataclass(frozen=True)
class EnvSettings(Settings):
    """How environments are made and run.

    Attributes:
      n_envs: Parallel environments: 8 by default, or as many as a ready-made one has. DQN's default is 1.
      env_backend: 'compiled', 'gymnasium', or 'auto' for the compiled twin where there is one.
      env_kwargs: Arguments for `gymnasium.make`, or for the function that makes the environment.
      n_workers: Processes that step the training environments; 0 steps them in this one.
      work_beside_workers: Whether this process steps a share of them too, and so uses its core while it would wait.
      worker_timeout_seconds: How long a worker may take over a step before it counts as hung.
      new_env_per_episode: For an exact resume of an environment that remembers earlier episodes.
    """

    n_envs: OptionalCount = None
    env_backend: Annotated[str, checks.one_of(["auto", "compiled", "gymnasium"])] = "auto"
    env_kwargs: Annotated[dict[str, Any] | None, checks.optional(check_env_kwargs)] = None
    n_workers: Natural = 0
    work_beside_workers: Flag = False
    worker_timeout_seconds: OptionalPositive = 300.0
    new_env_per_episode: Flag = False

    def for_evaluation(self, eval_env: Any) -> "EnvSettings":
        """Evaluation runs in this process, on Gymnasium's own environment if training does."""
        backend = "gymnasium" if self.n_workers else self.env_backend
        if eval_env is None:
            return dataclasses.replace(self, n_envs=None, n_workers=0, env_backend=backend)
        is_made = is_ready_made(eval_env) or isinstance(eval_env, CompiledEnv)
        return EnvSettings(
            env_backend="gymnasium" if backend == "gymnasium" and isinstance(eval_env, str) else "auto",
            new_env_per_episode=self.new_env_per_episode and not is_made,
        )


def is_ready_made(env: Any) -> bool:
    """Whether this is a live host environment, of which no more can be made."""
    return hasattr(env, "step") and not inspect.isclass(env) and not isinstance(env, CompiledEnv)


def blueprint_of_env(env: Any, settings: EnvSettings) -> dict[str, Any] | None:
    """Returns an id and its arguments, or None if plain data cannot say how to make the environment."""
    kwargs = settings.env_kwargs or {}
    return {"id": str(env), "kwargs": kwargs} if isinstance(env, str) and is_plain(kwargs) else None


def open_env(
    env: Any,
    settings: EnvSettings,
    default_n_envs: int = DEFAULT_N_ENVS,
    worker_setup: Callable[[], object] | None = None,
) -> CompiledEnv | EnvGroup:
    """Takes a Gymnasium id, a function that returns an environment, or an environment of any kind."""
    first, factory = _make_first(env, settings)
    is_compiled = isinstance(first, CompiledEnv)
    if settings.env_backend == ("gymnasium" if is_compiled else "compiled"):
        raise UsageError(
            f"env_backend is {settings.env_backend!r}, but {type(first).__name__} is not that kind. Use 'auto'."
        )
    if is_compiled:
        _refuse_settings(settings, _NEED_A_FACTORY, "a compiled environment")
        check_compiled_env(first)
        return first
    group = _as_group(first, is_owner=factory is not None)
    check_spaces(group.observation_space, group.action_space)
    if factory is None or not isinstance(group, LocalEnvs):
        _refuse_settings(settings, _NEED_A_FACTORY, "a ready-made or vector environment")
        if settings.n_envs not in (None, group.n_envs):
            raise UsageError(
                f"n_envs is {settings.n_envs}, but the ready-made environment has {group.n_envs}. "
                "Leave n_envs out, or pass an id or a function that makes one environment."
            )
        return group
    kinds = type(getattr(first, "unwrapped", first)).__mro__
    should_renew = settings.new_env_per_episode or any(kind.__name__ in _NEEDS_RENEWAL for kind in kinds)
    n_envs = settings.n_envs or default_n_envs
    if not settings.n_workers:
        return LocalEnvs(_make_more(first, factory, n_envs), factory if should_renew else None)
    group.close()
    return WorkerEnvs(
        factory,
        (group.observation_space, group.action_space),
        n_envs=n_envs,
        n_workers=settings.n_workers,
        should_renew=should_renew,
        keeps_a_share=settings.work_beside_workers,
        timeout_seconds=settings.worker_timeout_seconds,
        setup=worker_setup,
    )


def _make_first(env: Any, settings: EnvSettings) -> tuple[Any, Callable[[], Any] | None]:
    """Returns one environment, and a function that makes more if that is possible."""
    kwargs = settings.env_kwargs or {}
    if isinstance(env, str) and is_gymnax(env):
        return GymnaxEnv(env, **kwargs), None
    if isinstance(env, str) and atari.is_atari(env):
        atari.register_games()
        factory = functools.partial(atari.make_atari, env, **kwargs)
        with _explaining_id(env):
            return factory(), factory
    if isinstance(env, str):
        if ":" in env and not {"", str(Path.cwd())} & set(sys.path):
            sys.path.append(str(Path.cwd()))
        with _explaining_id(env):
            first: Any = gymnasium.make(env, **kwargs)
        if twin := _choose_twin(first, settings):
            first.close()
            return twin, None
        # A worker knows nothing of the ids that this process registered, so the factory holds the spec.
        spec = gymnasium.spec(first.spec.id)
        return first, functools.partial(gymnasium.make, spec, **{"disable_env_checker": True} | kwargs)
    if callable(env) and not is_ready_made(env) and not isinstance(env, CompiledEnv):
        factory = functools.partial(env, **kwargs)
        try:
            return factory(), factory
        except TypeError as error:
            raise UsageError(f"Cannot make the environment ({summarize(error)}). Check env_kwargs.") from error
    _refuse_settings(settings, ["env_kwargs"], "an environment that is already made")
    return env, None


def _as_group(env: Any, is_owner: bool) -> EnvGroup:
    if isinstance(env, VectorEnv):
        return VectorEnvs(env, is_owner)
    is_env = all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space"))
    if not is_env or hasattr(env, "num_envs"):
        raise UsageError(
            f"{env!r} is not an environment that Traxel can run. Give a Gymnasium id, a Gymnasium environment "
            "or vector environment, a CompiledEnv, or a function that returns one of these."
        )
    return LocalEnvs([env], is_owner=is_owner)


def _make_more(first: Any, factory: Callable[[], Any], n_envs: int) -> list[Any]:
    envs = [first, *(factory() for _ in range(n_envs - 1))]
    if len(identities_of(envs)) < n_envs:
        raise UsageError("The environment's factory returns one object again and again. It must make a new one.")
    return envs


def _choose_twin(env: Any, settings: EnvSettings) -> CompiledEnv | None:
    needs_host = settings.n_workers or settings.new_env_per_episode
    if settings.env_backend == "gymnasium" or (settings.env_backend == "auto" and needs_host):
        return None
    twin = find_twin(env.spec)
    if twin is None and settings.env_backend == "compiled":
        raise UsageError(
            f"{env.spec.id} has no compiled twin; {TWIN_NAMES} have one, when made without arguments. "
            "Set env_backend to 'auto' or 'gymnasium'."
        )
    return twin


@contextlib.contextmanager
def _explaining_id(env_id: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        extras = [extra for extra in ("box2d", "mujoco") if extra in str(error).lower()]
        fix = install_hint(extras[0]) if extras else f"{summarize(error)}."
        raise UsageError(f"The environment {env_id!r} needs a package that is missing. {fix}") from error
    except gymnasium.error.Error as error:
        hint = suggest(env_id.rpartition(":")[2], gymnasium.registry)
        raise UsageError(
            f"Gymnasium has no environment {env_id!r}.{hint or f' {summarize(error)}.'} "
            "For one of your own, name the module that registers it: 'my_module:MyEnv-v0'."
        ) from error
    except Exception as error:
        is_import = isinstance(error, ImportError)
        fix = (
            "Its module must be installed, or in the working directory."
            if is_import
            else "Check env_kwargs and the id."
        )
        raise UsageError(f"Cannot make the environment {env_id!r} ({summarize(error)}). {fix}") from error


def _refuse_settings(settings: EnvSettings, names: list[str], kind: str) -> None:
    for name in names:
        if getattr(settings, name):
            raise UsageError(f"{name} cannot apply to {kind}. Leave it out, or give a Gymnasium id or a factory.")

"""Turns whatever a user calls an environment into a compiled one or a group on the host."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from gymnasium.vector import VectorEnv

from traxel.errors import UsageError
from traxel.rl.envs.arguments import check_env_kwargs, fail_to_make, with_secrets
from traxel.rl.envs.backends import ENV_BACKENDS, MAX_N_HOST_ENVS, Made, Request, backend_of, is_gymnasium_id
from traxel.rl.envs.host.atari import AleGames
from traxel.rl.envs.host.group import EnvGroup, LocalEnvs
from traxel.rl.envs.host.vector import VectorEnvs
from traxel.rl.envs.host.workers import WorkerEnvs
from traxel.rl.envs.jax import adapted, compiled
from traxel.rl.envs.jax.compiled import CompiledEnv, check_compiled_env
from traxel.rl.envs.jax.gymnax_adapter import GymnaxEnv
from traxel.rl.envs.reading import LogInfo, Reading, check_log_info
from traxel.rl.masks import unmasked_space
from traxel.rl.spaces import check_spaces
from traxel.secrets import redact, redact_text
from traxel.settings import checks
from traxel.settings.checks import Flag, Natural, OptionalCount, OptionalPositive, Settings
from traxel.settings.describe import is_plain

DEFAULT_N_ENVS = 8
MAX_N_ENVS = 1 << 20
MAX_N_WORKERS = 1 << 10

# These keep physics state from one episode to the next, so only a new one replays exactly.
_NEEDS_RENEWAL = ("BipedalWalker", "CarRacing")
_NEED_A_FACTORY = ["n_workers", "new_env_per_episode"]
_NOTHING_ELSE = Reading()


@dataclasses.dataclass(frozen=True)
class EnvSettings(Settings):
    """Environments.

    Attributes:
      n_envs: How many environments are stepped in parallel. None means 8, or 1 in DQN, SAC, TD3, IQL, MBPO and SimPLe.
        A ready-made vector environment brings its own number. At most 1,048,576, or 65,536 that are made one by one.
      env_backend: 'gymnasium' steps Gymnasium's own environment, 'compiled' its JAX port, and 'ale' an Atari game in
        ALE's vector environment. 'auto' takes the port where there is one, and 'ale' for several games.
      env_kwargs: Arguments for `gymnasium.make`, or for the function that makes the environment. They reach `eval_env`
        too, if that is the same id or function.
      n_workers: How many subprocesses step the training environments, at most 1,024. 0 steps them in this process.
        Results do not depend on it.
      work_beside_workers: Whether this process steps a share of the environments too. With a worker for each other
        core, that is the quickest way.
      worker_timeout_seconds: How long a worker may take over one step before it counts as hung. None waits for ever.
      new_env_per_episode: Makes a new environment for each episode, so that one that remembers earlier episodes resumes
        exactly.
      action_masks: Invalid action masking: the policy chooses only among the actions that the environment allows.
      log_info (list[str] | dict[str, str]): Keys of `info` to log as `env/<key>`, each summed over an episode. A dict
        gives each key its own reduction: 'sum', 'mean', 'last', 'max' or 'min'.
    """

    n_envs: OptionalCount = None
    env_backend: Annotated[str, checks.one_of(ENV_BACKENDS)] = "auto"
    env_kwargs: Annotated[dict[str, Any] | None, checks.optional(check_env_kwargs)] = None
    n_workers: Natural = 0
    work_beside_workers: Flag = False
    worker_timeout_seconds: OptionalPositive = 300.0
    new_env_per_episode: Flag = False
    action_masks: Flag = False
    log_info: Annotated[LogInfo, check_log_info] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in ("n_envs", MAX_N_ENVS), ("n_workers", MAX_N_WORKERS):
            if (getattr(self, name) or 0) > most:
                raise UsageError(f"{name} is {getattr(self, name):,}, and may be at most {most:,}. Lower it.")

    @property
    def reading(self) -> Reading:
        return Reading.of(self.action_masks, self.log_info)

    def for_evaluation(self, eval_env: Any, train_env: Any = None) -> "EnvSettings":
        """Evaluation runs in this process, on Gymnasium's own environment if training does.

        The arguments go to `eval_env` if it names what `train_env` does, or is the run's only environment.
        """
        backend = "gymnasium" if self.n_workers else self.env_backend
        if eval_env is None or is_same_env(eval_env, train_env):
            return dataclasses.replace(self, n_envs=None, n_workers=0, env_backend=backend)
        is_made = is_ready_made(eval_env) or isinstance(eval_env, CompiledEnv)
        return EnvSettings(
            env_backend="gymnasium" if backend == "gymnasium" and is_gymnasium_id(eval_env) else "auto",
            env_kwargs=self.env_kwargs if train_env is None else None,
            new_env_per_episode=self.new_env_per_episode and not is_made,
            action_masks=self.action_masks,
            log_info=self.log_info,
        )


def is_same_env(first: Any, second: Any) -> bool:
    """Whether they are one id, with or without the module that registers it, or one function."""
    if is_gymnasium_id(first) and is_gymnasium_id(second):
        return first.rpartition(":")[2] == second.rpartition(":")[2]
    return (isinstance(first, str) or callable(first)) and first == second


def is_ready_made(env: Any) -> bool:
    """Whether this is a live host environment, of which no more can be made."""
    return hasattr(env, "step") and not inspect.isclass(env) and not isinstance(env, CompiledEnv)


def time_limit(env: CompiledEnv | EnvGroup) -> int | None:
    """Returns a length that no episode passes, whether Traxel cuts it there or the rules end it."""
    if isinstance(env, EnvGroup):
        return env.time_limit()
    env = adapted.as_made(env)
    return env.declared_limit if isinstance(env, GymnaxEnv) else env.max_episode_steps


def env_backend_of(env: CompiledEnv | EnvGroup) -> str:
    """Returns what 'auto' has come to."""
    return _kind_of(env.env if isinstance(env, VectorEnvs) else env)


def _kind_of(env: Any) -> str:
    return "compiled" if isinstance(env, CompiledEnv) else "ale" if isinstance(env, AleGames) else "gymnasium"


def reading_of(env: CompiledEnv | EnvGroup) -> Reading:
    return env.reading if isinstance(env, EnvGroup) else adapted.reading_of(env)


def info_keys(env: CompiledEnv | EnvGroup) -> set[str]:
    """Returns those of the latest step's info, or for a compiled environment of every step's."""
    return env.info_keys() if isinstance(env, EnvGroup) else compiled.info_keys(adapted.as_made(env))


def stored_env(env: Any, settings: EnvSettings) -> dict[str, Any] | None:
    """Returns an id and its arguments with secrets hidden, or None if plain data cannot say how to make it."""
    kwargs = settings.env_kwargs or {}
    return {"id": str(env), "kwargs": redact(kwargs)} if isinstance(env, str) and is_plain(kwargs) else None


def open_env(
    env: Any,
    settings: EnvSettings,
    default_n_envs: int = DEFAULT_N_ENVS,
    worker_setup: Callable[[], object] | None = None,
) -> CompiledEnv | EnvGroup:
    """Takes a Gymnasium id, a function that returns an environment, or an environment of any kind."""
    n_envs = settings.n_envs or default_n_envs
    first, factory = _make_first(env, settings, n_envs)
    if settings.env_backend not in ("auto", _kind_of(first)):
        raise UsageError(
            f"env_backend is {settings.env_backend!r}, but {type(first).__name__} is not that kind. Use 'auto'."
        )
    if isinstance(first, CompiledEnv):
        _refuse_settings(settings, _NEED_A_FACTORY, "a compiled environment")
        check_compiled_env(first)
        if settings.reading == _NOTHING_ELSE:
            return first
        check_compiled_env(wrapped := adapted.AdaptedEnv(first, settings.reading), type(first).__name__)
        return wrapped
    group = as_group(first, factory, settings.reading)
    check_spaces(unmasked_space(group.observation_space), group.action_space)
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
    if n_envs > MAX_N_HOST_ENVS:
        group.close()
        raise UsageError(
            f"n_envs is {n_envs:,}, and at most {MAX_N_HOST_ENVS:,} environments are made one by one. "
            "Lower it, or give a compiled or a vector environment."
        )
    if not settings.n_workers:
        return LocalEnvs([first, *(factory() for _ in range(n_envs - 1))], factory, should_renew, settings.reading)
    group.close()
    return WorkerEnvs(
        factory,
        (group.observation_space, group.action_space),
        n_envs=n_envs,
        n_workers=settings.n_workers,
        should_renew=should_renew,
        reading=settings.reading,
        keeps_a_share=settings.work_beside_workers,
        timeout_seconds=settings.worker_timeout_seconds,
        setup=worker_setup,
    )


def _make_first(env: Any, settings: EnvSettings, n_envs: int) -> Made:
    kwargs = with_secrets(settings.env_kwargs or {})
    if isinstance(env, str):
        needs_single_envs = any(getattr(settings, name) for name in _NEED_A_FACTORY)
        return backend_of(env).make(Request(env, kwargs, settings.env_backend, n_envs, needs_single_envs))
    if callable(env) and not is_ready_made(env) and not isinstance(env, CompiledEnv):
        factory = functools.partial(env, **kwargs)
        try:
            return factory(), factory
        except TypeError as error:
            fail_to_make("the environment", error, "Check env_kwargs.", factory.keywords)
    _refuse_settings(settings, ["env_kwargs"], "an environment that is already made")
    return env, None


def as_group(env: Any, factory: Callable[[], Any] | None = None, reading: Reading = _NOTHING_ELSE) -> EnvGroup:
    """The group closes the environment only if there is a `factory`, which made it."""
    if isinstance(env, VectorEnv):
        return VectorEnvs(env, factory, reading)
    is_env = all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space"))
    if not is_env or hasattr(env, "num_envs"):
        raise UsageError(
            f"{redact_text(repr(env))} is not an environment that Traxel can run. Give a Gymnasium id, a Gymnasium "
            "environment or vector environment, a CompiledEnv, or a function that returns one of these."
        )
    return LocalEnvs([env], factory, False, reading)


def _refuse_settings(settings: EnvSettings, names: list[str], kind: str) -> None:
    for name in names:
        if getattr(settings, name):
            raise UsageError(f"{name} cannot apply to {kind}. Leave it out, or give a Gymnasium id or a factory.")

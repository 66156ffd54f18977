"""The protocol for environments written in JAX."""

import abc
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from traxel.errors import UsageError, summarize
from traxel.models.model import Tree
from traxel.rl.envs.jax import misfits
from traxel.rl.envs.reading import SUCCESS
from traxel.rl.masks import unmasked_space
from traxel.rl.networks.distributions import distribution_for
from traxel.rl.spaces import Space, check_spaces
from traxel.settings import checks


class EnvStep(NamedTuple):
    """What a step of a `CompiledEnv` returns.

    Attributes:
      state (pytree): The new state, with the structure, shapes and types that `reset` gave it.
      observation (array | pytree): The new observation; at an episode's end, the final one.
      reward (float): The step's reward.
      terminated (bool): Whether the task has ended, so that no reward can follow.
      truncated (bool): Whether the episode is cut short for another reason than `max_episode_steps`.
      info: Numbers for `log_info`, and `is_success`. NaN stands for no value at this step.
    """

    state: Tree
    observation: Tree
    reward: Any
    terminated: Any
    truncated: Any = False
    info: Mapping[str, Any] | None = None


class CompiledEnv(abc.ABC):
    """The base of an environment that is written in JAX, as two pure functions.

    Write it for one environment. Traxel batches it, resets it and saves its state. For action masks, give it a method
    `action_masks(state)`, or its observation a key `action_mask`.

    Attributes:
      observation_space (Space): The Gymnasium space of one observation.
      action_space (Space): The Gymnasium space of one action.
      max_episode_steps (int | None): The time limit, if any, which Traxel applies.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int | None = None

    @abc.abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[Tree, Tree]:
        """Returns an episode's first state, any pytree of arrays, and its observation.

        Args:
          key (random key): A fresh random key.
        """

    @abc.abstractmethod
    def step(self, state: Tree, action: Tree, key: PRNGKeyArray) -> EnvStep:
        """Takes one action. It never resets: the final observation is needed for bootstrapping.

        Args:
          state (pytree): What `reset` or the last step returned as the state.
          action (array | pytree): One action, which is already inside the space.
          key (random key): A fresh random key.
        """


def reset_batch(env: CompiledEnv, keys: PRNGKeyArray) -> tuple[Tree, Tree, Tree]:
    """Returns the states, the observations and their misfits."""

    def reset(key: PRNGKeyArray) -> tuple[Tree, Tree, Tree]:
        state, observation = env.reset(key)
        return state, *misfits.conform(env.observation_space, observation)

    return jax.vmap(reset)(keys)


def step_batch(
    env: CompiledEnv, states: Tree, actions: Tree, keys: PRNGKeyArray, info_keys: Collection[str] = ()
) -> tuple[EnvStep, Tree]:
    """Also returns the observations' misfits. The info has each of `info_keys`, and `is_success` if there is one."""

    def step(state: Tree, action: Tree, key: PRNGKeyArray) -> tuple[EnvStep, Tree]:
        result = EnvStep(*env.step(state, action, key))
        observation, misfit = misfits.conform(env.observation_space, result.observation)
        return EnvStep(
            result.state,
            observation,
            jnp.asarray(result.reward, jnp.float32).reshape(()),
            jnp.asarray(result.terminated).astype(bool).reshape(()),
            jnp.asarray(result.truncated).astype(bool).reshape(()),
            _numbers_in(result.info or {}, info_keys),
        ), misfit

    return jax.vmap(step)(states, actions, keys)


def info_keys(env: CompiledEnv) -> set[str]:
    found: set[str] = set()

    def step() -> None:
        key, action = jax.random.key(0), jax.tree.map(lambda leaf: leaf[0], _some_actions(env))
        found.update(EnvStep(*env.step(env.reset(key)[0], action, key)).info or ())

    jax.eval_shape(step)
    return found


def trace_step(env: CompiledEnv) -> tuple[Tree, Tree]:
    """Returns the states after one reset and one step, and their misfit."""
    actions, keys = _some_actions(env), jax.random.split(jax.random.key(0), 1)
    states, _, misfit = reset_batch(env, keys)
    result, later_misfit = step_batch(env, states, actions, keys)
    return (states, result.state), misfits.earlier(misfit, later_misfit)


def check_compiled_env(env: CompiledEnv, name: str | None = None) -> None:
    """Traces one reset and step, to name a breach of the protocol before it fails deep inside a scan."""
    name = name or type(env).__name__
    if not hasattr(env, "observation_space") or not hasattr(env, "action_space"):
        raise UsageError(f"{name} must set observation_space and action_space to Gymnasium spaces.")
    check_spaces(unmasked_space(env.observation_space), env.action_space)
    checks.optional(checks.check_count)(f"{name}.max_episode_steps", env.max_episode_steps)
    distribution_for(env.action_space)  # Its refusal of a space is no breach of the protocol.
    try:
        states, misfit = jax.eval_shape(lambda: trace_step(env))
    except UsageError:
        raise
    except (TypeError, ValueError, LookupError) as error:
        raise UsageError(
            f"{name} does not follow the CompiledEnv protocol ({summarize(error)}). `reset` must return "
            "(state, observation) and `step` an EnvStep, both by JAX operations and to fit the spaces."
        ) from error
    first, second = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape[1:])}", states)
    if first != second:
        raise UsageError(f"{name} must keep its state's form, but `reset` gives {first} and `step` {second}.")
    if jax.tree.leaves(misfit):
        misfits.check(env.observation_space, jax.jit(lambda: trace_step(env)[1])())


def _some_actions(env: CompiledEnv) -> Tree:
    """Returns a batch of one."""
    distribution, key = distribution_for(env.action_space), jax.random.split(jax.random.key(0), 1)[0]
    parameters = jnp.zeros((1, distribution.n_outputs + distribution.n_shared))
    return distribution.to_action(distribution.sample(parameters, distribution.draw_noise(key, (1,))))


def _numbers_in(info: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(info, Mapping):
        raise TypeError(f"its info is a {type(info).__name__}, and no dict")
    numbers = {}
    for key in {*keys, *info.keys() & {SUCCESS}}:
        try:
            numbers[key] = jnp.asarray(jnp.nan if info.get(key) is None else info[key]).astype(jnp.float32).reshape(())
        except (TypeError, ValueError) as error:
            if key in keys:
                raise UsageError(
                    f"The environment's info[{key!r}] must be one number, since log_info names it ({summarize(error)})."
                ) from error
    return numbers

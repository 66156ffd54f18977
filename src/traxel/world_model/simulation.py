"""Rolls a world model forward: along given actions, or as an environment."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from traxel.errors import UsageError, summarize
from traxel.models.model import Tree
from traxel.models.world.world_model import Imagined, Steps, WorldModel
from traxel.rl.envs.jax.compiled import CompiledEnv, EnvStep
from traxel.rl.replay.transitions import take

Rule = Callable[[Array, Array], Array]
"""Maps batches of the previous and the new observations to a reward or a termination for each."""


def check_rule(name: str, rule: Rule | None, observations: Any) -> None:
    wanted = f"{name} must map two batches of observations to a value for each row, by JAX operations"
    n = len(jax.tree.leaves(observations)[0])
    try:
        shape = rule and jax.eval_shape(lambda x: jnp.asarray(rule(x, x)), observations).shape
    except Exception as error:
        raise UsageError(f"{wanted}, but fails ({summarize(error)}).") from error
    if shape not in (None, (), (n,)):
        raise UsageError(f"{wanted}, but gives shape {shape} for {jax.tree.map(jnp.shape, observations)}.")


def as_context(model: WorldModel, observations: Tree, actions: Array) -> Steps:
    """Takes [batch, time, ...], each action beside the observation that it led to, and fits that to the window."""
    assert model.window
    (n, length), window = actions.shape[:2], model.window
    parts = (
        jax.tree.map(lambda *both: jnp.concatenate(both, axis=1)[:, -window:], each.blank(n, window), each.cast(x))
        for x, each in zip((observations, actions), model.spaces, strict=True)
    )
    return Steps(*parts, jnp.full(n, min(length, model.window)))  # type: ignore[call-arg]


def imagine_along(
    model: WorldModel, variables: Tree, context: Steps, actions: Array, key: PRNGKeyArray, temperature: Any
) -> Imagined:
    """Feeds the model its own observations, with these actions, [batch, time, ...]."""

    def take_step(past: Steps, inputs: tuple[Array, PRNGKeyArray]) -> tuple[Steps, Imagined]:
        imagined = model.imagine(variables, past, *inputs, temperature)
        return past.followed_by(inputs[0], imagined.observation), imagined

    _, imagined = jax.lax.scan(take_step, context, (actions.swapaxes(0, 1), jax.random.split(key, actions.shape[1])))
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), imagined)


class SimulatedEnv(CompiledEnv):
    """A world model as an environment. Its variables may be traced, so new weights need no new program.

    Args:
      model, variables: The world model.
      draw_start: Maps a key to the `Steps` of one real episode so far.
      reward_fn, done_fn: Each replaces the model's head, if given.
      max_episode_steps: The time limit.
    """

    def __init__(
        self,
        model: WorldModel,
        variables: Tree,
        draw_start: Callable[[PRNGKeyArray], Steps],
        reward_fn: Rule | None,
        done_fn: Rule | None,
        max_episode_steps: int | None = None,
    ) -> None:
        self._model, self._variables, self._draw_start = model, variables, draw_start
        self._reward_fn, self._done_fn, self.max_episode_steps = reward_fn, done_fn, max_episode_steps
        self.observation_space, self.action_space = (value_range.space() for value_range in model.spaces)

    def reset(self, key: PRNGKeyArray) -> tuple[Steps, Array]:
        past = self._draw_start(key)
        return past, take(past.latest, 0)

    def step(self, state: Steps, action: Array, key: PRNGKeyArray) -> EnvStep:
        model_key, termination_key = jax.random.split(key)
        observation, reward, logit, _ = self._model.imagine(self._variables, state, action[None], model_key, 1.0)
        previous, terminated = state.latest, logit > jax.random.logistic(termination_key)
        return EnvStep(
            state.followed_by(action[None], observation),
            take(observation, 0),
            self._reward_fn(previous, observation) if self._reward_fn else reward,
            self._done_fn(previous, observation) if self._done_fn else terminated,
        )

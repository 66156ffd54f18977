"""Rolls a world model forward along given actions."""

from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from traxel.models.model import Tree
from traxel.models.world.world_model import Imagined, Steps, WorldModel


def imagine_along(
    model: WorldModel, variables: Tree, context: Steps, actions: Array, key: PRNGKeyArray, temperature: Any
) -> Imagined:
    """Feeds the model its own observations, with these actions, [batch, time, ...]."""

    def take_step(past: Steps, inputs: tuple[Array, PRNGKeyArray]) -> tuple[Steps, Imagined]:
        imagined = model.imagine(variables, past, *inputs, temperature)
        return past.followed_by(inputs[0], imagined.observation), imagined

    _, imagined = jax.lax.scan(take_step, context, (actions.swapaxes(0, 1), jax.random.split(key, actions.shape[1])))
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), imagined)

"""Loads a trained policy for use."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from traxel.errors import UsageError
from traxel.models.contract import Tree
from traxel.rl.batches import check_choices, conform, stack_observations, to_space_type
from traxel.rl.network import PolicyAndValue
from traxel.rl.spaces import ARRAY_SPACES, map_space
from traxel.trainer.checkpoints.reading import read_checkpoint
from traxel.trainer.restoring import restore_for_inference
from traxel.trainer.trainer import PathLike


class Policy:
    """Maps one raw observation, or a batch of them, to the greedy action in the environment's space."""

    def __init__(self, network: PolicyAndValue, weights: Tree, model_state: Tree) -> None:
        self.observation_space, self.action_space = network.observation_space, network.action_space
        self._network = weights, model_state
        actor = network.actor()

        def act_greedily(weights: Tree, model_state: Tree, observations: Tree) -> Tree:
            n = len(jax.tree.leaves(observations)[0])
            noise = jnp.zeros_like(actor.draw_noise(jax.random.key(0), (n,)))
            return actor.act(weights, model_state, actor.initial_carry(n), observations, noise)[0].in_space

        self._act = jax.jit(act_greedily)

    def __call__(self, observation: Any) -> Any:
        batch, is_single = self._to_batch(observation)
        check_choices(self.observation_space, batch)
        actions = to_space_type(self.action_space, np.asarray(self._act(*self._network, batch)))
        if not is_single:
            return actions
        # Discrete's values are scalars; those of the other spaces are arrays, even without dimensions.
        return actions[0] if isinstance(self.action_space, spaces.Discrete) else actions[0, ...]

    def _to_batch(self, observation: Any) -> tuple[Tree, bool]:
        """For a Dict or Tuple space, a batch is either a list of observations, or one with batched parts."""
        space = self.observation_space
        if isinstance(observation, list) and not isinstance(space, ARRAY_SPACES):
            return stack_observations(space, observation), False
        batch_shapes = set()

        def add_batch_axis(leaf: Any, value: Any) -> Any:
            array = np.asarray(value)
            batch_shape = array.shape[: array.ndim - len(leaf.shape)]
            if array.shape != (*batch_shape, *leaf.shape) or len(batch_shape) > 1:
                raise ValueError(f"shape {array.shape} where {leaf.shape} is due")
            batch_shapes.add(batch_shape)
            return conform(leaf, array if batch_shape else array[None])

        try:
            if isinstance(space, spaces.Tuple) and not isinstance(observation, tuple):
                raise TypeError("a tuple, or a list of tuples, is due")
            batch = map_space(add_batch_axis, space, observation)
            if len(batch_shapes) > 1:
                raise ValueError("parts with different batch sizes")
        except (ValueError, TypeError, LookupError) as error:
            has_info = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict)
            fix = " `env.reset()` returns (observation, info): pass only the first." if has_info else ""
            raise UsageError(
                f"The policy takes one observation from {space}, or a batch of them, "
                f"but got something else ({error}).{fix}"
            ) from error
        return batch, batch_shapes == {()}


def load_policy(path: PathLike, model: Any = None) -> Policy:
    """Returns a run's policy. It needs no gin file or environment, and writes nothing.

    Args:
      path: A run's folder, a kept checkpoint's folder, or a `model.pkl`.
      model: The network's body, needed only if it is not a stock one.
    """
    record = read_checkpoint(path)
    if record["blueprint"]["kind"] != "policy":
        raise UsageError(f"{path} holds a supervised model. Open it with traxel.load_model.")
    network = PolicyAndValue.from_blueprint(record["blueprint"], model)
    return Policy(network, *restore_for_inference(record, network.init, path))

"""PPO for a policy with memory. A minibatch is whole columns of the rollout, each unrolled from its first carry."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.algorithms.ppo.learning import PPOLearning, Samples
from traxel.rl.algorithms.shuffling import random_orders
from traxel.rl.networks.base import Outputs
from traxel.rl.types import Rollout, in_a_row
from traxel.trainer.state import Learner


class Columns(NamedTuple):
    """Each environment's carry as it was when the rollout began, and the steps that start an episode."""

    carry: Tree
    resets: Bool[Array, "time env"]


class RecurrentPPOLearning(PPOLearning):
    def score(self, learner: Learner, rollout: Rollout) -> Samples:
        network, done = self.network, rollout.terminated | rollout.truncated
        resets = jnp.concatenate([jnp.zeros_like(done[:1]), done[:-1]])
        variables, seen = (learner.weights, learner.model_state), (rollout.carry, rollout.observation, resets)
        outputs = network.unroll(*variables, *seen)
        # What follows a step is read with the carry after it, so a time limit's value recalls the episode that it cut.
        following, goes_on = jax.tree.map(lambda leaf: leaf[None], in_a_row((rollout.next_observation, done & False)))
        next_value = network.unroll(*variables, in_a_row(outputs.carries), following, goes_on).value
        acted = network.unroll(*rollout.collected_by, *seen) if rollout.collected_by else outputs  # type: ignore[call-arg]
        observation, action, parameters = in_a_row((rollout.observation, rollout.action, acted.parameters))
        return Samples(
            observation,
            action,
            network.distribution.log_prob(parameters, action),
            outputs.value.ravel(),
            self.advantage(rollout, outputs.value, next_value),
            Columns(rollout.carry, resets),
        )

    def minibatches(self, key: PRNGKeyArray, samples: Samples) -> Array:
        """The indices are those of environments."""
        n_steps, n_envs = samples.columns.resets.shape
        return random_orders(key, self.settings.n_passes, n_envs).reshape(-1, self.settings.batch_size // n_steps)

    def take(self, samples: Samples, indices: Array) -> Samples:
        carry, resets = samples.columns
        rows = (resets.shape[1] * jnp.arange(len(resets))[:, None] + indices[None]).ravel()
        columns = Columns(jax.tree.map(lambda leaf: leaf[indices], carry), resets[:, indices])
        return super().take(samples._replace(columns=()), rows)._replace(columns=columns)

    def latest(self, observations: Tree) -> Tree:
        return observations

    def forward(self, weights: Tree, model_state: Tree, batch: Samples, key: PRNGKeyArray) -> Outputs:
        carry, resets = batch.columns
        observations = jax.tree.map(lambda leaf: leaf.reshape(*resets.shape, *leaf.shape[1:]), batch.observation)
        outputs = self.network.unroll(weights, model_state, carry, observations, resets, key)
        return Outputs(in_a_row(outputs.parameters), outputs.value.ravel(), outputs.model_state)

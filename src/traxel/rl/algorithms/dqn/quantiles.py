"""DQN with quantile regression (Dabney et al., 2018), as pure functions."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.algorithms.dqn.learning import DQNLearning, QValues, q_of
from traxel.rl.types import PerSample

Quantiles = Float[Array, "batch quantile"]


def quantile_loss(quantiles: Quantiles, targets: Quantiles) -> PerSample:
    """2 mean_ij |tau_i - 1[d_ij < 0]| huber(d_ij), where d_ij = target_j - quantile_i and tau_i = (i + 1/2) / N.

    The paper sums over i. This is DQN's own loss at N = 1, so `cql_weight` and `max_gradient_norm` suit any N.
    """
    n = quantiles.shape[1]
    tau, differences = (jnp.arange(n)[None, :, None] + 0.5) / n, targets[:, None, :] - quantiles[:, :, None]
    return 2 * (jnp.where(differences < 0, 1 - tau, tau) * optax.huber_loss(differences)).mean(axis=(1, 2))


class QuantileLearning(DQNLearning):
    """An action's estimate is its quantiles, where DQN's is its Q value."""

    def estimates(
        self, weights: Tree, state: Tree, windows: Tree, key: PRNGKeyArray | None = None
    ) -> tuple[Array, QValues, Tree]:
        return self.network.quantiles(weights, state, windows, key)

    def td_losses(self, estimates: Array, action: Array, targets: Array) -> tuple[PerSample, PerSample]:
        quantiles = q_of(estimates, action)
        return quantile_loss(quantiles, targets), (quantiles - targets).mean(axis=1)

"""Estimates of return and advantage."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Steps = Float[Array, "time env"]
Flags = Bool[Array, "time env"]


def generalized_advantage(
    reward: Steps,
    value: Steps,
    next_value: Steps,
    terminated: Flags,
    truncated: Flags,
    gamma: float,
    lambda_: float,
) -> Steps:
    """Returns GAE's advantages (Schulman et al., 2016). A time limit bootstraps, and a termination does not.

    ```
    delta_t = r_t + gamma (1 - terminated_t) V(next observation_t) - V(observation_t)
    A_t = delta_t + gamma lambda (1 - terminated_t) (1 - truncated_t) A_{t+1}
    ```

    Args:
      reward: Each step's reward.
      value: The value of each observation.
      next_value: The value of each next observation.
      terminated: Where the task ended.
      truncated: Where the episode was cut short.
      gamma: The discount factor.
      lambda_: The trade between bias (0) and variance (1).
    """
    delta = reward + gamma * jnp.where(terminated, 0, next_value) - value
    carried_share = jnp.where(terminated | truncated, 0, gamma * lambda_).astype(delta.dtype)

    def step_back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = step[0] + step[1] * later
        return advantage, advantage

    return jax.lax.scan(step_back, jnp.zeros_like(delta[0]), (delta, carried_share), reverse=True)[1]


def td_lambda_returns(reward: Array, discount: Array, value: Array, successor: Array, lambda_: float) -> Array:
    """TD(lambda) over transitions in any order. `value` is that of each one's next observation.

    G_i = r_i + discount_i ((1 - lambda) value_i + lambda G_successor(i))
    G_i = r_i + discount_i value_i, where `successor` is negative because the episode is over or cut

    Each pass puts the successor's equation into each one's own, so n steps take log2(n) passes.
    """
    share = jnp.where(successor >= 0, lambda_, 0)

    def substitute(terms: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        known, factor, successor = terms
        return known + factor * known[successor], factor * factor[successor], successor[successor]

    terms = reward + discount * (1 - share) * value, discount * share, jnp.maximum(successor, 0)
    return jax.lax.while_loop(lambda terms: (terms[1] > 0).any(), substitute, terms)[0]


def explained_variance(value: Array, target: Array) -> Float[Array, ""]:
    """1 - Var(target - value) / Var(target); 0 if the targets are all equal."""
    return jnp.where(target.var() > 0, 1 - (target - value).var() / target.var(), 0)

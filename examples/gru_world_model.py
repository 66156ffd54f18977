"""A recurrent world model, for tasks in which one observation does not tell the whole state.

    traxel train --config_file=examples/gru_world_model.gin --output_dir=runs/gru

It is only the network. Traxel scales its inputs, and adds the loss, `srl_eval`, sampling and `as_env`.
"""

import gin
import jax.numpy as jnp
from flax import linen


@gin.configurable
class GRUWorldModel(linen.Module):
    width: int = 64

    @linen.compact
    def __call__(self, inputs):
        """Takes scaled observations, [batch, time, n], and the action taken after each, [batch, time, m]."""
        observations, actions = inputs["observations"], inputs["actions"]
        features = jnp.tanh(linen.Dense(self.width, name="encoder")(observations))
        steps = jnp.concatenate([features, observations, actions], axis=-1)
        memory = linen.RNN(linen.GRUCell(self.width, name="memory"))(steps)
        hidden = linen.silu(linen.Dense(self.width, name="hidden")(jnp.concatenate([memory, steps], axis=-1)))
        outcomes = linen.Dense(2, name="outcomes")(hidden)
        return {
            "change": linen.Dense(observations.shape[-1], name="change")(hidden),
            "reward": outcomes[..., 0],
            "termination_logit": outcomes[..., 1],
            # Optional. These depend on each observation alone, so a policy's body can start from them.
            "features": features,
        }

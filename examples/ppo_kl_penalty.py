"""PPO with one more loss term: a penalty on KL(old, new), beside the clip. From the repository's root:

traxel train-rl --config_file=examples/ppo_kl_penalty.gin --output_dir=runs/kl
"""

import gin
import jax.numpy as jnp

from traxel import extend, rl


@gin.configurable
class PenalizedPPO(rl.PPO):
    """`kl_weight` is a number or a schedule."""

    def __init__(self, train_env, eval_env=None, output_dir=None, kl_weight=1.0, **kwargs):
        self._kl_weight = kl_weight
        super().__init__(train_env, eval_env, output_dir, **kwargs)

    def extra_losses(self, batch):
        kl = (jnp.exp(batch.log_ratio) - 1 - batch.log_ratio).mean()
        return {"train/kl_penalty": extend.value_at(self._kl_weight, batch.clock) * kl}

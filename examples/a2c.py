"""A new algorithm: advantage actor-critic (Mnih et al., 2016). From the repository's root:

traxel train-rl --config_file=examples/a2c_catch.gin --output_dir=runs/a2c --n_seeds=4
"""

import dataclasses

import gin
import jax
import optax

from traxel import extend, rl
from traxel.trainer import Learner


@dataclasses.dataclass(frozen=True)
class A2CSettings(extend.Settings):
    learning_rate: extend.Schedulable = 1e-3
    gamma: extend.Fraction = 0.99
    lambda_: extend.Fraction = 1.0
    value_weight: extend.NonNegative = 0.5
    entropy_weight: extend.Schedulable = 0.01


@gin.configurable
class A2C(rl.PolicyBasedTrainer):
    """Makes one update from each short rollout."""

    @extend.flat_settings
    def __init__(self, train_env, eval_env=None, output_dir=None, *, a2c: A2CSettings, shared: extend.RLSettings):
        self._a2c = a2c
        super().__init__(train_env, eval_env, output_dir, shared)

    def solve(self, problem):
        settings = self._a2c
        network = extend.PolicyAndValue(problem.observation_space, problem.action_space, problem.body)
        optimizer = extend.optimizer_for(network, optax.adam, settings.learning_rate, max_gradient_norm=0.5)

        def init(key):
            weights, model_state = network.init(key)
            return Learner(weights, model_state, optimizer.init(weights))

        def learn(learner, rollout, key, clock):
            steps, shape = extend.in_a_row(network.in_windows(rollout)), rollout.reward.shape
            next_value = network.apply(learner.weights, learner.model_state, steps.next_observation).value

            def loss(weights):
                parameters, value, model_state = network.apply(weights, learner.model_state, steps.observation, key)
                fixed_value = jax.lax.stop_gradient(value)
                advantage = extend.generalized_advantage(
                    rollout.reward,
                    fixed_value.reshape(shape),
                    next_value.reshape(shape),
                    rollout.terminated,
                    rollout.truncated,
                    settings.gamma,
                    settings.lambda_,
                ).ravel()
                policy_loss = -(advantage * network.distribution.log_prob(parameters, steps.action)).mean()
                value_loss = ((value - fixed_value - advantage) ** 2).mean()
                entropy = network.distribution.entropy(parameters).mean()
                bonus = extend.value_at(settings.entropy_weight, clock) * entropy
                metrics = {"train/policy_loss": policy_loss, "train/value_loss": value_loss, "train/entropy": entropy}
                return policy_loss + settings.value_weight * value_loss - bonus, (model_state, metrics)

            weights, slots, (model_state, metrics), _ = optimizer.update(learner.weights, learner.slots, clock, loss)
            return Learner(weights, network.observe(model_state, extend.in_a_row(rollout.observation)), slots), metrics

        # An epoch is many rounds, so that logging and saving do not outweigh the small updates.
        round_size = 5 * problem.n_envs
        pace = extend.Pace(round_size, n_rounds=problem.epoch_size(2000, round_size) // round_size)
        algorithm = extend.Algorithm(init, network.actor(), learn)
        return extend.Solution(algorithm, network, pace, extend.flat_values(settings))

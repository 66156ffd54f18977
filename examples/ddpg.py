"""A new off-policy algorithm: deep deterministic policy gradient (Lillicrap et al., 2016). From the repository's root:

traxel train-rl --config_file=examples/ddpg_pendulum.gin --output_dir=runs/ddpg
"""

import dataclasses

import gin
import optax

from traxel import extend, rl
from traxel.trainer import Learner


@dataclasses.dataclass(frozen=True)
class DDPGSettings(extend.Settings):
    learning_rate: extend.Schedulable = 1e-3
    batch_size: extend.Count = 256
    gamma: extend.Fraction = 0.99
    n_step_return: extend.Count = 1
    priority_exponent: extend.Fraction = 0.0
    min_replay_size: extend.Count = 100
    target_tau: extend.Fraction = 0.005
    exploration_noise: extend.Schedulable = 0.1


@gin.configurable
class DDPG(rl.PolicyBasedTrainer):
    """Makes one update for each step. `kwargs` are the settings of every RL trainer, and of the replay buffer."""

    default_n_envs = 1

    @extend.flat_settings
    def __init__(self, train_env=None, eval_env=None, output_dir=None, *, ddpg: DDPGSettings, **kwargs):
        self._ddpg = ddpg
        super().__init__(train_env, eval_env, output_dir, **kwargs)

    def solve(self, problem):
        settings, spaces, n_envs = self._ddpg, (problem.observation_space, problem.action_space), problem.n_envs
        network = extend.ActorAndCritics(*spaces, problem.body, n_critics=1, is_deterministic=True)
        optimizers = [
            extend.optimizer_for(network, optax.adam, settings.learning_rate, tower=tower)
            for tower in ("torso", "critic_torso")
        ]

        def init(key):
            weights, model_state = network.init(key)
            slots = [each.init(part) for each, part in zip(optimizers, network.split(weights), strict=True)]
            return Learner(weights, model_state, slots, extras={"target": weights})

        def learn(learner, replay, key, clock):
            def update(learner, batch, key):
                (actor, critic), state = network.split(learner.weights), learner.model_state
                # A network's value is Q of its own greedy action.
                next_value = network.apply(learner.extras["target"], state, batch.next_observation).value

                def critic_loss(critic):
                    (q,), changed = network.q_values(critic, state, batch.observation, batch.action, key)
                    error = q - (batch.reward + batch.discount * next_value)
                    return batch.mean(error**2), (changed, error)

                def actor_loss(actor):
                    parameters, changed = network.action_parameters(actor, state, batch.observation, key)
                    action = network.distribution.greedy_sample(parameters)
                    (q,), _ = network.q_values(critic, state, batch.observation, action)
                    return -batch.mean(q), changed

                actor_slots, critic_slots = learner.slots
                critic, critic_slots, (state, error), of_critic = optimizers[1].update(
                    critic, critic_slots, clock, critic_loss
                )
                actor, actor_slots, state, of_actor = optimizers[0].update(actor, actor_slots, clock, actor_loss)
                target = optax.incremental_update(actor | critic, learner.extras["target"], settings.target_tau)
                metrics = {"train/critic_loss": of_critic["loss"], "train/actor_loss": of_actor["loss"]}
                return Learner(actor | critic, state, [actor_slots, critic_slots], {"target": target}), error, metrics

            return extend.learn_from_batches(update, learner, replay, key, clock, n_updates=n_envs)

        actor = network.exploring_actor(settings.min_replay_size, settings.exploration_noise)
        algorithm = extend.ReplayAlgorithm(init, actor, network.observe, learn)
        pace = extend.Pace(n_envs, n_rounds=problem.epoch_size(1000, n_envs) // n_envs)
        replay = extend.ReplaySpec(
            settings.batch_size,
            settings.gamma,
            settings.n_step_return,
            settings.min_replay_size,
            settings.priority_exponent,
        )
        return extend.Solution(algorithm, network, pace, extend.flat_values(settings), replay=replay)

"""Training a world model on a replay buffer, and playing in it from that buffer's steps, as pure functions."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from traxel.models.adapters import as_model
from traxel.models.model import Tree
from traxel.models.world.world_model import Steps, WorldModel, at_time
from traxel.rl.algorithms.updates import repeat
from traxel.rl.collectors.compiled import Player
from traxel.rl.envs.jax.adapted import AdaptedEnv
from traxel.rl.envs.simulated import CUT, DISAGREEMENT, READING, SimulatedEnv, SimulationSettings, variables_of
from traxel.rl.networks.distributions import Distribution
from traxel.rl.replay.ring import Indices, ReplayState, Ring
from traxel.rl.replay.transitions import take
from traxel.rl.spaces import Space
from traxel.rl.types import Actor, Metrics, Rollout, in_a_row
from traxel.supervised.metrics.per_example import weighted_total
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock, Scalar
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric
from traxel.world_model.episodes import are_unchanged
from traxel.world_model.losses import world_model_loss

SIMULATED = "simulated"
OF_SIMULATION = (
    REWARD := Metric(f"{SIMULATED}/reward", "The mean reward of a step.", SIMULATED, must_be_finite=True),
    TERMINATION_RATE := Metric(f"{SIMULATED}/termination_rate", "The share of steps that terminate.", SIMULATED),
    MEAN_DISAGREEMENT := Metric(f"{SIMULATED}/disagreement", "The mean disagreement of an ensemble.", SIMULATED),
    CUT_RATE := Metric(f"{SIMULATED}/cut_rate", "The share of steps after which max_disagreement cuts.", SIMULATED),
)


@dataclasses.dataclass(frozen=True)
class ModelLearning:
    """Binds them to a model, and to a buffer whose actions are samples of the policy's `distribution`."""

    module: WorldModel
    optimizer: Optimizer
    batch_size: int
    simulation: SimulationSettings
    distribution: Distribution
    ring: Ring

    def init(self, key: PRNGKeyArray) -> Learner:
        weights, state = as_model(self.module).init(key, self.module.blank_inputs())
        return Learner(weights, state, self.optimizer.init(weights))

    def predict(self, weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray | None = None) -> Tree:
        """Returns the outputs and the model state. It trains if given a key."""
        some_key = jax.random.key(0) if key is None else key
        return as_model(self.module).apply(weights, state, inputs, some_key, key is not None)

    def steps_at(self, replay: ReplayState, indices: Indices) -> Steps:
        """Returns the model's windows that end in these rows."""
        assert self.module.window
        chain = [indices]
        for _ in range(self.module.window - 1):
            chain.insert(0, self.ring.previous(replay, chain[0]))
        rows, (seen, acted) = jnp.stack(chain, axis=1), self.module.spaces
        actions = self.distribution.to_action(in_a_row(replay.transitions.action[rows]))
        n_real = 1 + (rows[:, 1:] != rows[:, :-1]).sum(axis=1)  # A row with none before it is its own predecessor.
        observations = self.ring.observations_at(replay, rows)
        return Steps(seen.cast(observations), acted.cast(actions.reshape(*rows.shape, *acted.shape)), n_real)

    def loss(
        self, weights: Tree, state: Tree, replay: ReplayState, indices: Indices, key: PRNGKeyArray | None
    ) -> tuple[Scalar, Tree]:
        """The mean over these rows, each predicted from those before it, and the state. It trains if given a key."""
        latest = self.steps_at(replay, indices)
        steps = latest.from_the_start()
        inputs = {"observations": steps.observations, "actions": steps.actions}
        outputs, state = self.predict(weights, state, inputs, key)
        is_last = jax.nn.one_hot(steps.n_real - 1, steps.length) * (steps.n_real > 1)[:, None]
        reward, terminated = take([replay.transitions.reward, replay.transitions.terminated], indices)
        columns = [reward, terminated]
        if not self.module.has_terminal_observations:
            columns.append(terminated & are_unchanged(at_time(latest.observations, -2), latest.latest))
        targets = jnp.stack(columns, axis=1)[:, None].repeat(steps.length, axis=1)
        total, weight = weighted_total("loss", world_model_loss, outputs, targets, is_last)
        return total / jnp.maximum(weight, 1), state

    def train(
        self, model: Learner, replay: ReplayState, key: PRNGKeyArray, clock: Clock, n_updates: Array
    ) -> tuple[Learner, Scalar]:
        """Also returns the mean loss."""

        def update(model: Learner, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            indices, dropout_key = self.ring.draw_uniformly(replay, key, self.batch_size), jax.random.fold_in(key, 1)
            weights, slots, state, metrics = self.optimizer.update(
                model.weights,
                model.slots,
                clock,
                lambda weights: self.loss(weights, model.model_state, replay, indices, dropout_key),
            )
            return model._replace(weights=weights, model_state=state, slots=slots), {"loss": metrics["loss"]}

        model, metrics = repeat(update, model, key, n_updates)
        return model, metrics["loss"]

    def simulate(
        self,
        model: Learner,
        replay: ReplayState,
        actor: Actor,
        policy: Learner,
        shape: tuple[int, int],
        horizon: Array | None,
        keys: PRNGKeyArray,
        clock: Clock,
        observation_space: Space | None = None,
    ) -> tuple[Rollout, Metrics]:
        """Plays [time, env] steps, with three keys. Each episode goes on from a real step, for at most the horizon."""

        def draw_start(key: PRNGKeyArray) -> Steps:
            led_to = self.ring.draw_uniformly(replay, key, 1)
            return self.steps_at(replay, self.ring.previous(replay, led_to))

        (start_key, noise_key, env_key), (n_steps, n_envs) = keys, shape
        env = SimulatedEnv(self.module, variables_of(model), draw_start, self.simulation, None, observation_space)
        player = Player(AdaptedEnv(env, READING), actor, n_envs, horizon, clip_rewards=False)
        play = player.begin(start_key, jnp.zeros(n_envs, jnp.int32))
        chances = actor.collecting_noise(noise_key, shape, clock), jax.random.split(env_key, n_steps)
        _, rollout, _ = player.play_round(policy, play, jax.random.key_data(start_key), chances)  # type: ignore[arg-type]
        means = {REWARD: rollout.reward, TERMINATION_RATE: rollout.terminated}
        if self.module.has_disagreement:
            means |= {MEAN_DISAGREEMENT: rollout.extras[DISAGREEMENT], CUT_RATE: rollout.extras[CUT]}
        return rollout._replace(extras=()), {metric.tag: values.mean() for metric, values in means.items()}

"""SimPLe's two kinds of learning, as pure functions: of the world model from the replay, and of the policy in it."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from traxel.models.adapters import as_model
from traxel.models.model import Tree
from traxel.models.world.world_model import Steps, WorldModel
from traxel.rl.algorithms.updates import repeat
from traxel.rl.collectors.compiled import Player
from traxel.rl.networks.distributions import Distribution
from traxel.rl.replay.ring import Indices, ReplayState, Ring
from traxel.rl.replay.transitions import take
from traxel.rl.tracking.metrics import GRADIENTS_L2
from traxel.rl.types import Algorithm, Metrics
from traxel.settings import checks
from traxel.settings.checks import Count, Settings
from traxel.supervised.metrics import weighted_total
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock, OptionalSchedulable, Scalar
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric
from traxel.world_model.losses import world_model_loss
from traxel.world_model.simulation import SimulatedEnv

_FOLDER = "simple"
_OWN_METRICS = (
    WORLD_MODEL_LOSS := Metric(
        "simple/world_model_loss", "The world model's mean loss in the epoch's updates.", _FOLDER, must_be_finite=True
    ),
    NEW_PLAY_LOSS := Metric(
        "simple/new_play_loss",
        "The world model's loss on new play, which it has not seen.",
        _FOLDER,
        must_be_finite=True,
    ),
    N_WORLD_MODEL_UPDATES := Metric(
        "simple/n_world_model_updates", "The world model's updates in all.", _FOLDER, "last"
    ),
    N_SIMULATED_STEPS := Metric("simple/n_simulated_steps", "The simulated steps in all.", _FOLDER, "last"),
    SIMULATED_REWARD := Metric("simple/simulated_reward", "The mean reward of a simulated step.", _FOLDER),
    SIMULATED_TERMINATION_RATE := Metric(
        "simple/simulated_termination_rate", "The share of simulated steps that end an episode.", _FOLDER
    ),
)


def simple_metrics(of_policy: Iterable[Metric]) -> list[Metric]:
    return [*map(_over_simulated_epochs, of_policy), *_OWN_METRICS]


def _over_simulated_epochs(metric: Metric) -> Metric:
    """The real step is the same in all of them, so the last says no more than any other."""
    if metric == GRADIENTS_L2:
        return Metric(metric.tag, "The mean norm of the policy's gradient, before clipping.")
    return dataclasses.replace(metric, reduction="mean") if metric.reduction == "last" else metric


@dataclasses.dataclass(frozen=True)
class SimPLeSettings(Settings):
    """SimPLe's own settings. Schedules count real steps.

    Attributes:
      world_model: A `SerializedModel` or an `MLPWorldModel`, which is the default.
      window: Observations in a sequence of its training. The default is 2 for an MLP, and otherwise 4.
      world_model_optimizer, world_model_learning_rate, world_model_batch_size: The default rate is 0.001.
      n_world_model_updates: In each epoch.
      replay_capacity: How many of the latest real observations it learns from.
      n_simulated_epochs: PPO's epochs inside the model, in each of SimPLe's.
      n_simulated_envs, simulated_horizon: The shape of each one's rollout. It starts from real steps in the replay.
      reward_fn, done_fn: Functions of (previous observations, observations) that replace the model's heads.
    """

    world_model: Any = None
    window: Annotated[int | None, checks.optional(checks.whole_number(2))] = None
    world_model_optimizer: Any = optax.adam
    world_model_learning_rate: OptionalSchedulable = None
    world_model_batch_size: Count = 128
    n_world_model_updates: Count = 2000
    replay_capacity: Count = 100_000
    n_simulated_epochs: Count = 20
    n_simulated_envs: Count = 32
    simulated_horizon: Count = 64
    reward_fn: checks.OptionalFunction = None
    done_fn: checks.OptionalFunction = None


class _StoppedClock(Clock):
    """Simulated steps move no schedule."""

    def after(self, n_steps: Any) -> Self:
        return self


@dataclasses.dataclass(frozen=True)
class SimPLeLearning:
    model: WorldModel
    optimizer: Optimizer
    policy: Algorithm
    distribution: Distribution
    ring: Ring
    settings: SimPLeSettings

    def example(self, n: int = 1) -> Tree:
        seen, acted = self.model.spaces
        return {"observations": seen.blank(n, self.model.window), "actions": acted.blank(n, self.model.window)}

    def predict(self, weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray | None = None) -> Tree:
        """It trains if given a key."""
        return as_model(self.model).apply(
            weights, state, inputs, jax.random.key(0) if key is None else key, key is not None
        )[0]

    def init_model(self, key: PRNGKeyArray) -> Learner:
        weights, state = as_model(self.model).init(key, self.example())
        return Learner(weights, state, self.optimizer.init(weights))

    def steps_at(self, replay: ReplayState, indices: Indices) -> tuple[Steps, Array]:
        """Returns the windows that end in these rows, and which are whole."""
        (observations, samples, position), is_whole = self.ring.windows(replay, indices)
        actions = self.distribution.to_action(samples.reshape(-1, *samples.shape[2:])).reshape(
            *samples.shape[:2], *self.model.spaces.action.shape
        )
        parts = (value_range.cast(x) for x, value_range in zip((observations, actions), self.model.spaces, strict=True))
        return Steps(*parts, jnp.minimum(position + 1, samples.shape[1])), is_whole  # type: ignore[call-arg]

    def model_loss(
        self, weights: Tree, state: Tree, replay: ReplayState, indices: Indices, key: PRNGKeyArray | None
    ) -> Scalar:
        """The mean over these rows, each predicted from those before it. It trains if given a key."""
        steps, is_whole = self.steps_at(replay, indices)
        observations, actions, n_real = steps.from_the_start()
        outputs = self.predict(weights, state, {"observations": observations, "actions": actions}, key)
        is_last = jax.nn.one_hot(n_real - 1, steps.length) * (is_whole & (n_real > 1))[:, None]
        outcomes = jnp.stack(take([replay.transitions.reward, replay.transitions.terminated], indices), axis=1)
        total, weight = weighted_total(
            "loss", world_model_loss, outputs, outcomes[:, None].repeat(steps.length, axis=1), is_last
        )
        return total / jnp.maximum(weight, 1)

    def train_model(
        self, model: Learner, replay: ReplayState, key: PRNGKeyArray, clock: Clock, n_updates: Array
    ) -> tuple[Learner, Metrics]:
        def update(model: Learner, key: PRNGKeyArray) -> tuple[Learner, Metrics]:
            indices = self.ring.draw_uniformly(replay, key, self.settings.world_model_batch_size)
            weights, slots, _, metrics = self.optimizer.update(
                model.weights,
                model.slots,
                clock,
                lambda at: (self.model_loss(at, model.model_state, replay, indices, jax.random.fold_in(key, 1)), None),
            )
            return model._replace(weights=weights, slots=slots), {WORLD_MODEL_LOSS.tag: metrics["loss"]}

        return repeat(update, model, key, n_updates)

    def train_policy(
        self, learner: Learner, model: Learner, replay: ReplayState, key: PRNGKeyArray, clock: Clock
    ) -> tuple[Learner, Metrics]:
        """One epoch of PPO, on a rollout that begins anew. Its returns bootstrap where it ends."""
        settings, actor = self.settings, self.policy.actor
        shape = settings.simulated_horizon, settings.n_simulated_envs

        def draw_start(key: PRNGKeyArray) -> Steps:
            led_to = self.ring.draw_uniformly(replay, key, 1)
            return self.steps_at(replay, self.ring.previous(replay, led_to))[0]

        env = SimulatedEnv(
            self.model, {"params": model.weights, **model.model_state}, draw_start, settings.reward_fn, settings.done_fn
        )
        player, (start_key, noise_key, env_key, learning_key) = (
            Player(env, actor, shape[1], None, False),
            jax.random.split(key, 4),
        )
        play = player.begin(start_key, jnp.zeros(shape[1], jnp.int32))
        chances = actor.collecting_noise(noise_key, shape, clock), jax.random.split(env_key, shape[0])
        _, rollout, _ = player.play_round(learner, play, jax.random.key_data(start_key), chances)  # type: ignore[arg-type]
        learner, metrics = self.policy.learn(learner, rollout, learning_key, _StoppedClock(*clock))
        return learner, metrics | {
            SIMULATED_REWARD.tag: rollout.reward.mean(),
            SIMULATED_TERMINATION_RATE.tag: rollout.terminated.mean(),
        }

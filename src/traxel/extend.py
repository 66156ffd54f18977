"""The parts for adding an RL algorithm. examples/a2c.py and examples/ddpg.py are built from them."""

from traxel.rl.algorithms.ppo.learning import Minibatch
from traxel.rl.algorithms.returns import generalized_advantage
from traxel.rl.algorithms.updates import learn_from_batches
from traxel.rl.experience.experience import Pace
from traxel.rl.networks.critics import ActorAndCritics
from traxel.rl.networks.heads import LinearHead
from traxel.rl.networks.kinds import PolicyAndValue
from traxel.rl.problem import Problem, Solution, optimizer_for
from traxel.rl.replay.replay import Batch, Replay
from traxel.rl.replay.settings import ReplaySettings, ReplaySpec
from traxel.rl.trainer import RLSettings
from traxel.rl.types import Algorithm, ReplayAlgorithm, Rollout, in_a_row
from traxel.settings.checks import Count, Fraction, NonNegative, Settings
from traxel.settings.flat import flat_settings, flat_values
from traxel.trainer.schedules.scheduled import Schedulable, value_at
from traxel.trainer.tracking.metrics import Metric

__all__ = [
    "ActorAndCritics",
    "Algorithm",
    "Batch",
    "Count",
    "Fraction",
    "LinearHead",
    "Metric",
    "Minibatch",
    "NonNegative",
    "Pace",
    "PolicyAndValue",
    "Problem",
    "RLSettings",
    "Replay",
    "ReplayAlgorithm",
    "ReplaySettings",
    "ReplaySpec",
    "Rollout",
    "Schedulable",
    "Settings",
    "Solution",
    "flat_settings",
    "flat_values",
    "generalized_advantage",
    "in_a_row",
    "learn_from_batches",
    "optimizer_for",
    "value_at",
]

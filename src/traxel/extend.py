"""What it takes to add an RL algorithm. docs/extending.md is the guide, and examples/a2c.py follows it."""

from traxel.rl.algorithms.returns import generalized_advantage
from traxel.rl.experience.experience import Pace
from traxel.rl.networks.kinds import PolicyAndValue
from traxel.rl.problem import Problem, Solution, optimizer_for
from traxel.rl.trainer import RLSettings
from traxel.rl.types import Algorithm, Rollout, in_a_row
from traxel.settings.checks import Fraction, NonNegative, Settings
from traxel.settings.flat import flat_settings, flat_values
from traxel.trainer.schedules.scheduled import Schedulable, value_at
from traxel.trainer.tracking.metrics import Metric

__all__ = [
    "Algorithm",
    "Fraction",
    "Metric",
    "NonNegative",
    "Pace",
    "PolicyAndValue",
    "Problem",
    "RLSettings",
    "Rollout",
    "Schedulable",
    "Settings",
    "Solution",
    "flat_settings",
    "flat_values",
    "generalized_advantage",
    "in_a_row",
    "optimizer_for",
    "value_at",
]

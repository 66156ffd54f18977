"""What it takes to add an RL algorithm. docs/extending.md is the guide, and examples/a2c.py follows it."""

from traxel.rl.algorithms.contract import Algorithm
from traxel.rl.algorithms.returns import generalized_advantage
from traxel.rl.experience.contract import Pace
from traxel.rl.networks.heads import PolicyAndValue
from traxel.rl.policy_based_trainer import RLSettings
from traxel.rl.problem import Problem, Solution, optimizer_for
from traxel.rl.rollout import Rollout, in_a_row
from traxel.settings.checks import Fraction, NonNegative, Settings
from traxel.settings.flat import flat_settings, flat_values
from traxel.trainer.schedules import Schedulable, value_at

__all__ = [
    "Algorithm",
    "Fraction",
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

"""The bounds that the curves of a healthy PPO run keep."""

import math

from traxel.rl.algorithms.ppo.learning import APPROX_KL, CLIP_FRACTION, ENTROPY, EXPLAINED_VARIANCE
from traxel.rl.tracking.health import HealthCheck

_LEAST_ENTROPY_OF_CHOICES = 0.02
_LEAST_STD = 0.02
_MOST_KL = 0.1
_MOST_CLIP_FRACTION = 0.5
_SMALLER_UPDATES = "Lower learning_rate or n_passes, raise batch_size, or set target_kl."


def health_checks(n_gaussians: int) -> list[HealthCheck]:
    """Takes how many numbers of an action are drawn from a Gaussian."""
    least_entropy = _LEAST_ENTROPY_OF_CHOICES + n_gaussians * math.log(_LEAST_STD * math.sqrt(2 * math.pi * math.e))
    return [
        HealthCheck(
            "entropy",
            ENTROPY,
            lambda entropy, _: entropy < least_entropy,
            "The policy's entropy has collapsed, so it no longer explores.",
            "Raise entropy_weight (try 0.01) or lower learning_rate, in a new run.",
        ),
        HealthCheck(
            "approx_kl",
            APPROX_KL,
            lambda kl, _: kl > _MOST_KL,
            f"The KL divergence stays above {_MOST_KL}, so each epoch moves the policy too far.",
            _SMALLER_UPDATES,
        ),
        HealthCheck(
            "clip_fraction",
            CLIP_FRACTION,
            lambda share, _: share > _MOST_CLIP_FRACTION,
            f"The clip fraction stays above {_MOST_CLIP_FRACTION}, so most samples are outside the clip.",
            _SMALLER_UPDATES,
        ),
        HealthCheck(
            "explained_variance",
            EXPLAINED_VARIANCE,
            lambda share, _: share < 0,
            "The explained variance stays below zero, so the value predicts returns worse than a constant would.",
            "Set normalize_rewards and normalize_observations. If train/approx_kl is near 0, raise learning_rate, "
            "and otherwise lower it.",
        ),
    ]

"""A run that is going wrong says so once, and one that learns says nothing."""

import math

import pytest

from tests.support import events
from tests.support.runs import small_dqn, small_ppo
from traxel.rl.algorithms.dqn.learning import Q_MEAN
from traxel.rl.algorithms.ppo.health import health_checks
from traxel.rl.algorithms.q_bounds import q_check
from traxel.rl.tracking.health import Health
from traxel.trainer import History
from traxel.trainer.tracking.summaries import Summaries

HEALTHY = {"entropy": 0.5, "approx_kl": 0.01, "clip_fraction": 0.1, "explained_variance": 0.8}
FLAT, RISING, LOST = [20.0] * 40, [20.0 + 10 * i for i in range(40)], [20.0] * 3 + [400.0] * 17 + [50.0] * 20


def warned_at(messages, checks, curves, returns, read_rewards=None, is_warm_start=False):
    """Takes each curve's values by epoch, and returns the tag and the step of each warning."""
    health = Health(checks, Summaries(None, History(), 0), read_rewards, is_warm_start)
    for step, mean_return in enumerate(returns, start=1):
        values = {f"train/{name}": x[step - 1] if isinstance(x, list) else x for name, x in curves.items()}
        health.note_epoch(step, {"train": values, "rl": {"rl/avg_return": mean_return}})
    found = [text.partition("train/")[2].split() for text in messages.messages]
    return [(words[0], int(words[5].rstrip(",."))) for words in found]


@pytest.mark.parametrize(
    ("name", "value"), [("entropy", 0.01), ("approx_kl", 0.2), ("clip_fraction", 0.6), ("explained_variance", -0.1)]
)
@pytest.mark.parametrize(("returns", "steps"), [(FLAT, [13]), (RISING, []), (LOST, [29])])
def test_a_bad_curve_counts_only_beside_a_return_that_has_stalled(messages, name, value, returns, steps):
    # By step 29, nine of the last ten returns are 50: a mean of 85, where a quarter of the gain would be 115.
    assert warned_at(messages, health_checks(0), HEALTHY | {name: value}, returns) == [(name, step) for step in steps]


def test_a_curve_must_stay_out_of_bounds(messages):
    assert warned_at(messages, health_checks(0), HEALTHY | {"approx_kl": ([0.5] * 9 + [0.0]) * 4}, FLAT) == []


@pytest.mark.parametrize(("returns", "n_warnings"), [([500.0] * 40, 0), ([500.0] * 3 + [200.0] * 37, 1)])
def test_a_warm_start_need_not_gain(messages, returns, n_warnings):
    found = warned_at(messages, health_checks(0), HEALTHY | {"entropy": 0.0}, returns, is_warm_start=True)
    assert len(found) == n_warnings


@pytest.mark.parametrize(("std", "n_warnings"), [(0.03, 0), (0.015, 1)])
def test_a_gaussians_entropy_is_judged_by_its_deviation(messages, std, n_warnings):
    entropy = 6 * 0.5 * math.log(2 * math.pi * math.e * std**2)
    assert len(warned_at(messages, health_checks(6), HEALTHY | {"entropy": entropy}, FLAT)) == n_warnings


@pytest.mark.parametrize(
    ("rewards", "gamma", "q", "is_diverging"),
    [
        ((0, 1), 0.99, 150, False),
        ((0, 1), 0.99, 250, True),
        ((-1, 0), 0.99, -150, False),
        ((-1, 0), 0.99, 150, True),
        ((0, 1), 0.9, -30, True),
        ((0, 0), 0.99, 0.5, False),
        ((0, 1), 1.0, 1e6, False),
    ],
)
def test_q_is_held_to_what_the_rewards_allow(messages, rewards, gamma, q, is_diverging):
    found = warned_at(messages, [q_check(Q_MEAN, gamma, "")], {"q_mean": q}, RISING, lambda: rewards)
    assert found == [("q_mean", 10)] * is_diverging


def test_what_has_gone_wrong_before_a_resume_and_was_not_said_is_said_at_once(messages):
    history = History()
    for step in range(1, 21):
        history.append("train", "train/q_mean", step, 1e6)
    health = Health([q_check(Q_MEAN, 0.99, "")], Summaries(None, history, 21), lambda: (0, 1), False)
    health.note_epoch(21, {"train": {"train/q_mean": 1e6}})
    assert "at step 21." in messages.text


DIVERGING = {"learning_rate": 3.0, "target_sync_updates": 1, "gamma": 0.999, "n_step_return": 1, "loss": "huber"}
DIVERGING |= {"double": False}


@pytest.mark.parametrize(
    ("make", "settings", "name"),
    [
        (small_ppo, {"learning_rate": 1.0, "n_interactions_per_epoch": 32}, "entropy"),
        (small_dqn, DIVERGING, "q_mean"),
    ],
)
@pytest.mark.slow
def test_a_real_run_says_so_once_over_a_resume(tmp_path, messages, make, settings, name):
    for _ in range(2):
        with make("CartPole-v1", tmp_path, **settings) as trainer:
            trainer.run_until(n_epochs=trainer.epoch + 40)
    (said,) = [text for text in messages.messages if f"train/{name} is" in text]
    (shown,) = events.texts(tmp_path / "train", f"Warnings/{name}")
    assert said == f"{tmp_path}: {' '.join(shown.split())}"
    assert "learning_rate" in said

"""Defaults that depend on the problem, and those of 0.1.0, which a run that began with them keeps."""

import functools

import numpy as np
import pytest

import traxel
from tests.support.runs import assert_identical, record_of, small_dqn, small_ppo
from traxel import models

RELU = models.MLP((64, 64), out_activation=True, kernel_init="fan_in_uniform")
LOG = [{"observations": np.zeros((41, 4), np.float32), "actions": np.arange(40) % 2, "rewards": np.ones(40)}]
LOG[0] |= {"terminals": np.arange(40) == 39, "timeouts": np.zeros(40, bool)}


@pytest.mark.parametrize(
    ("make", "env", "settings", "expected"),
    [
        (small_dqn, "CartPole-v1", {}, {"n_step_return": 5, "loss": "squared", "double": True}),
        (small_dqn, "CartPole-v1", {"n_quantiles": 3}, {"n_step_return": 5, "loss": "huber"}),
        (small_dqn, "CartPole-v1", {"dataset": LOG}, {"n_step_return": 1, "loss": "huber", "double": False}),
        (small_ppo, "CartPole-v1", {}, {"normalize_rewards": False}),
        (small_ppo, "Pendulum-v1", {}, {"normalize_rewards": True}),
    ],
)
def test_they_suit_the_problem(make, env, settings, expected):
    with make(env, **settings) as trainer:
        assert {name: trainer.settings[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("make", "env", "former"),
    [
        (small_dqn, "CartPole-v1", {"model": RELU, "n_step_return": 1, "loss": "huber", "double": False}),
        (small_dqn, "CartPole-v1", {"exploration_rate": 0.1}),
        (small_ppo, "Pendulum-v1", {"normalize_rewards": False}),
    ],
)
def test_a_run_goes_on_with_those_that_it_began_with(tmp_path, make, env, former):
    with make(env, tmp_path / "whole", **former) as trainer:
        trainer.run(64)
    for settings in former, dict.fromkeys(former):
        with make(env, tmp_path / "resumed", **settings) as trainer:
            trainer.run(32)
    assert_identical(record_of(tmp_path / "resumed")["weights"], record_of(tmp_path / "whole")["weights"])


def test_dqn_explores_less_and_less():
    with small_dqn(exploration_rate=None) as dqn:
        dqn.run(32)
    assert dqn.history.latest("train", "training/exploration_rate") == (32, pytest.approx(1 - 0.97 * 32 / 10_000))


def test_on_a_dataset_dqn_takes_the_rate_that_an_old_config_binds_and_no_other(messages):
    small_dqn(dataset=LOG, exploration_rate=0.1).close()
    assert "exploration_rate has no effect on a dataset" in messages.text
    with pytest.raises(traxel.UsageError, match="exploration_rate=None"):
        small_dqn(dataset=LOG, exploration_rate=0.2)


def test_weights_of_the_former_network_are_not_put_behind_another_activation(tmp_path):
    with small_dqn(output_dir=tmp_path, model=RELU) as trainer:
        trainer.run(32)
    observation = np.float32([[1, -2, 0.1, 2]])
    with small_dqn(model=None, init_checkpoint=tmp_path) as warm, small_dqn(model=None) as fresh:
        found, saved = (policy.apply({}, observation) for policy in (warm.policy, traxel.load_policy(tmp_path)))
        np.testing.assert_allclose(found["action_parameters"], saved["action_parameters"], rtol=1e-5)
        assert "tanh" in str(fresh.settings["model"])


def test_a_group_gains_no_seed_with_other_defaults_than_its_runs_have(tmp_path):
    def train(n_seeds, **settings):
        make = functools.partial(small_dqn, "CartPole-v1", **settings)
        return traxel.train_group(make, tmp_path, 16, n_seeds=n_seeds, random_seed=0)

    train(1, n_step_return=1)
    with pytest.raises(traxel.RunError, match="seed_1: It would differ from seed_0, which has n_step_return=1"):
        train(2)
    (runs,) = train(2, n_step_return=1).values()
    assert [(record_of(run)["step"], record_of(run)["settings"]["n_step_return"]) for run in runs] == [(16, 1)] * 2

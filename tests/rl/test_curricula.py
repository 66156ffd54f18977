"""Trainers that call their environments: going back, other settings, and vmapped runs."""

import functools

import jax
import numpy as np
import optax
import pytest

from tests.support.compiled_envs import CompiledCounter
from tests.support.curricula import Levels
from tests.support.runs import assert_same_run, record_of, small_dqn, small_ppo
from traxel import train_group
from traxel.trainer import TrainingStepCallback


def test_reset_goes_back_to_the_level_of_the_checkpoint(tmp_path, caplog):
    with small_ppo(Levels, tmp_path / "run") as ppo:
        ppo.call_envs("harder")
        ppo.run(16)
        ppo.call_envs("harder", by=5)
        ppo.reset()
        assert ppo.call_envs("level") == [2, 2]
        ppo.reset(tmp_path / "new")
        assert (ppo.call_envs("level"), "inexact" in caplog.text) == ([1, 1], False)
    with small_ppo(Levels, tmp_path / "run", n_envs=4) as ppo:
        assert ppo.call_envs("first_level") == [2] * 4


class Paying(CompiledCounter):
    def pay_more(self):
        self.reward += 1


class Raise(TrainingStepCallback):
    """Only the run of seed 0 changes, and only after a vmapped call has computed its second epoch."""

    def on_step_begin(self, step):
        if self.loop.epoch and not self.loop.random_seed:
            self.loop.call_envs("pay_more")


def test_evaluation_keeps_the_compiled_environment_as_it_was_made():
    with small_dqn(Paying(length=2), n_eval_episodes=1, callbacks=[Raise]) as dqn:
        dqn.run(32)
        assert dqn.call_envs("reward") == [2, 2]
        assert [value for name, value in dqn.evaluate().items() if "raw_reward_mean" in name] == [2]


@pytest.mark.slow
def test_vmapped_runs_follow_their_own_curricula_and_resume_exactly(tmp_path):
    class Zero(TrainingStepCallback):
        def on_step_begin(self, step):
            if self.loop.epoch == 2 and self.loop.random_seed == 1:
                learner = self.loop.learner
                self.loop.learner = learner._replace(weights=jax.tree.map(lambda leaf: 0 * leaf, learner.weights))

    make = functools.partial(small_ppo, Paying(length=2), optimizer=optax.sgd, n_passes=1, callbacks=[Raise, Zero])
    (whole,) = train_group(make, tmp_path / "whole", 48, n_seeds=2, random_seed=0).values()
    for steps in 32, 48:
        (halves,) = train_group(make, tmp_path / "halves", steps, n_seeds=2, random_seed=0).values()
    for run, other, returns in zip(whole, halves, ([2, 4, 6], [2, 2, 2]), strict=True):
        assert_same_run(run, other)
        with make(output_dir=run, random_seed=None) as ppo:
            assert [value for _, value in ppo.history.get("rl", "rl/avg_return")] == returns
    # With no weights, the hidden layer gets no gradient.
    assert not any(np.any(array) for name, array in record_of(whole[1])["weights"].items() if "kernel" in name)

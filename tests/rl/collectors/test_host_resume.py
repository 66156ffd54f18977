"""Where replay cannot bring an environment back, the run says so and begins new episodes."""

import itertools

import gymnasium
import pytest

from tests.support.envs import Counter
from tests.support.runs import record_of, small_ppo

TICKETS = itertools.count()


class IgnoresItsSeed(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=next(TICKETS))


class PaysByTheClock(Counter):
    def step(self, action):
        self.reward = next(TICKETS)
        return super().step(action)


@pytest.mark.parametrize(
    ("env", "settings", "reason"),
    [
        (IgnoresItsSeed, {}, "environment 0 gave other results for the same seed and actions"),
        (PaysByTheClock, {}, "environment 0 gave other results"),
        (lambda: Counter(length=99), {"max_resume_steps": 7}, "longer than max_resume_steps"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), {}, "resets itself"),
    ],
)
def test_an_inexact_resume_says_why(tmp_path, caplog, env, settings, reason):
    with small_ppo(env, tmp_path, **settings) as trainer:
        trainer.train_epoch()
        before = trainer.state.source["collector"]
        trainer.reset(tmp_path)
        after = trainer.state.source["collector"]
        trainer.train_epoch()
    assert ("The resume is inexact" in caplog.text, reason in caplog.text) == (True, True)
    assert (after["length"].tolist(), trainer.step) == ([0, 0], 32)
    assert all(after["episode"] > before["episode"])


def test_an_environment_that_remembers_resumes_exactly_if_renewed(tmp_path, caplog):
    class Remembers(Counter):
        def observe(self):
            return super().observe() + len(self.seeds)

    for should_renew in (True, False):
        with small_ppo(Remembers, tmp_path / str(should_renew), new_env_per_episode=should_renew) as trainer:
            trainer.run(16)
            trainer.reset(trainer.output_dir)
        assert ("inexact" in caplog.text) != should_renew


def test_renewal_reaches_the_evaluation_environment_too():
    class PaysMoreEachEpisode(Counter):
        def reset(self, **options):
            self.reward += 1
            return super().reset(**options)

    with small_ppo(Counter, eval_env=PaysMoreEachEpisode, n_eval_episodes=1, new_env_per_episode=True) as trainer:
        assert trainer.evaluate() == trainer.evaluate()


@pytest.mark.parametrize(("length", "n_actions"), [(7, 3), (10**6, 0)])
def test_the_saved_actions_do_not_grow_with_the_run(tmp_path, length, n_actions):
    with small_ppo(lambda: Counter(length), tmp_path, max_resume_steps=20) as trainer:
        trainer.run(160)
    assert len(record_of(tmp_path)["source"]["collector/actions"]) == n_actions

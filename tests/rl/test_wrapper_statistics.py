"""The statistics of Gymnasium's normalizing wrappers are part of the run."""

import contextlib
import functools
import logging

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation, NormalizeReward, vector

import traxel
from tests.support.envs import Counter
from tests.support.runs import assert_identical, small_ppo
from tests.support.scripted_envs import normalized_counter
from traxel import RunError, UsageError
from traxel.rl.envs.registry import EnvSettings, open_env


class Watched(gymnasium.ObservationWrapper):
    def __init__(self, env, seen):
        super().__init__(env)
        self.seen = seen

    def observation(self, observation):
        self.seen.append(observation)
        return observation


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (lambda: FrameStackObservation(normalized_counter(), 2), {}),
        (lambda: NormalizeReward(Counter(length=4)), {}),
        pytest.param(normalized_counter, {"n_workers": 1, "work_beside_workers": True}, marks=pytest.mark.slow),
        pytest.param(lambda: SyncVectorEnv([normalized_counter] * 2), {}, marks=pytest.mark.slow),
    ],
    ids=["in-mid-episode", "at-an-episodes-end", "workers", "vector"],
)
def test_a_resume_is_exact(tmp_path, caplog, env, settings):
    with small_ppo(env, tmp_path, **settings) as trainer:
        trainer.reset(tmp_path)
        trainer.run(32)
    with small_ppo(env, tmp_path, **settings) as trainer:
        trainer.run(32)
        resumed = trainer.state
        trainer.reset(None)
        trainer.run(64)
        assert_identical(resumed, trainer.state)
    assert warnings_in(caplog) == []


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Returns a run's folder, what its evaluation saw, and its first observation by the wrappers' own formula."""
    folder, raw, evaluated = tmp_path_factory.mktemp("normalized"), [], []

    def make():
        return NormalizeObservation(Watched(Counter(), raw))

    def make_for_evaluation():
        return Watched(NormalizeObservation(Counter()), evaluated)

    with small_ppo(make, folder, eval_env=make_for_evaluation, n_eval_episodes=1, new_env_per_episode=True) as trainer:
        trainer.run(32)
    times = np.array(raw)[:, 0]
    return folder, evaluated, (np.arange(4) - times.mean()) / times.std()


def test_evaluation_sees_what_training_saw(trained):
    _, evaluated, expected = trained
    np.testing.assert_allclose(np.array(evaluated)[:4, 0], expected, atol=1e-4)


@pytest.mark.parametrize("place", ["snapshots/32", "checkpoints/best"])
def test_a_loaded_policy_sees_what_training_saw(trained, tmp_path, place):
    folder, _, expected = trained
    policy, seen = traxel.load_policy(folder / place), []
    env = Watched(NormalizeObservation(Counter()), seen)
    for play in policy.evaluate, functools.partial(policy.record, tmp_path / "played"):
        seen.clear()
        play(env, n_episodes=2)
        np.testing.assert_allclose(np.unique(np.array(seen)[:, 0]), expected, atol=1e-4)
        assert env.env.obs_rms.count == 1e-4
    policy.sync_normalization(env)
    by_hand = [env.reset()[0], *(env.step(0)[0] for _ in range(3))]
    np.testing.assert_allclose(np.array(by_hand)[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("start", ["init_checkpoint", "resume_from"])
def test_other_environments_start_from_the_runs_statistics(trained, start):
    folder, _, expected = trained
    seen = []
    small_ppo(lambda: Watched(NormalizeObservation(Counter()), seen), n_envs=4, **{start: folder}).close()
    # The wrapper has taken in one more observation by then. With no statistics it would give 0.
    np.testing.assert_allclose(np.array(seen)[:, 0], [expected[0]] * 4, atol=0.1)


def test_an_environment_that_is_not_wrapped_alike_is_refused(trained):
    with pytest.raises(UsageError, match="The environment lacks the NormalizeObservation wrapper"):
        traxel.load_policy(trained[0]).evaluate(Counter)
    with pytest.raises(UsageError, match="eval_env lacks the NormalizeObservation wrapper"):
        small_ppo(normalized_counter, eval_env=Counter, n_eval_episodes=1)
    with pytest.raises(UsageError, match="eval_env has a NormalizeObservation wrapper, and train_env has none"):
        small_ppo(Counter, eval_env=normalized_counter, n_eval_episodes=1)


def test_a_vector_wrappers_statistics_outlive_the_episodes_that_cannot_be_replayed(tmp_path):
    first, second = (vector.NormalizeReward(SyncVectorEnv([Counter] * 2)) for _ in range(2))
    with small_ppo(first, tmp_path) as trainer:
        trainer.run(16)
    small_ppo(second, tmp_path).close()
    assert vars(second.return_rms) == vars(first.return_rms)
    assert first.return_rms.count == pytest.approx(16, abs=0.01)


def test_statistics_reach_environments_in_gymnasiums_own_processes():
    moments = {"obs_rms/mean": np.array([10.0, 0]), "obs_rms/var": np.array([4.0, 1]), "obs_rms/count": np.array(1.0)}
    group = open_env(lambda: AsyncVectorEnv([normalized_counter], context="spawn"), EnvSettings())
    with contextlib.closing(group):
        with group.normalizing_by(moments):
            seen = group.reset(np.ones(1, bool), np.zeros(1, int)), group.step(np.zeros(1, int)).observation
        assert [each[0, 0] for each in seen] == pytest.approx([-5, -4.5])
        assert group.get_statistics()[0]["obs_rms/count"] == 1e-4


@pytest.mark.filterwarnings("ignore:overflow")
def test_statistics_that_are_not_finite_are_not_saved(tmp_path):
    with small_ppo(lambda: NormalizeReward(Counter(reward=1e200)), tmp_path) as trainer:
        with pytest.raises(RunError, match="return_rms/var is not finite"):
            trainer.run(16)
        assert not (tmp_path / "checkpoints" / "16").exists()

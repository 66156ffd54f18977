import shutil

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import traxel
from tests.support import events, glossary
from tests.support.runs import assert_same_run, record_of, small_awr, small_dqn, small_ppo
from tests.support.worlds import Corridor, Cutter, imagining, small_mbpo, small_simple, train_tiny_ensemble
from traxel import UsageError
from traxel.models.world.world_model import Imagined, WorldModel
from traxel.rl.envs.simulated import SimulatedEnv, SimulationSettings, starting_among
from traxel.trainer import linear_decay

RETURN = "eval", "eval/raw_reward_mean/temperature_0.0"


@pytest.fixture(scope="module")
def cartpole_run(tmp_path_factory):
    return train_tiny_ensemble(tmp_path_factory.mktemp("cartpole"), "CartPole-v1")


def test_a_policy_learns_the_corridor_with_no_real_step(corridor_run, tmp_path):
    options = {"learning_rate": 0.05, "gamma": 0.8, "n_envs": 8, "n_interactions_per_epoch": 64, "batch_size": 64}
    with imagining(small_ppo, Corridor, corridor_run, tmp_path, 1000, n_eval_episodes=8, **options) as ppo:
        before = ppo.evaluate()
        ppo.run(0)
    assert (ppo.step, ppo.phase_steps) == (0, {"imagined": 1024})
    assert traxel.load_policy(tmp_path)([1, 2, 3, 4]).tolist() == [1] * 4
    assert before[RETURN[1]] < 3
    assert ppo.history.get(*RETURN) == [(0, 3)]
    assert ppo.history.modes == ["eval", "imagined"]
    traxel.plot_runs(tmp_path, tmp_path / "curves.svg")
    assert ">imagined steps<" in (tmp_path / "curves.svg").read_text()


class Counting(gymnasium.Wrapper):
    n_steps = n_resets = 0

    def step(self, action):
        self.n_steps += 1
        return super().step(action)

    def reset(self, **options):
        self.n_resets += 1
        return super().reset(**options)


def test_imagined_steps_have_their_own_curves_and_move_schedules_but_no_budget(cartpole_run, tmp_path):
    env = Counting(gymnasium.make("CartPole-v1"))
    options = {"n_envs": 1, "learning_rate": linear_decay(1e-3, 80), "n_imagined_starts": 5, "imagined_horizon": 2}
    with imagining(small_ppo, env, cartpole_run, tmp_path, 40, max_disagreement=None, **options) as ppo:
        assert env.n_resets == 5 + 1
        with pytest.raises(UsageError, match="by step 80, so the steps from 80 to 104 would train nothing"):
            ppo.run(64)
        ppo.run(32)
    assert env.n_steps == ppo.step == 32
    rate = "training/learning_rate"
    rates = [*ppo.history.get("imagined", f"imagined/{rate}"), *ppo.history.get("train", rate)]
    np.testing.assert_allclose(rates, [(16, 8e-4), (32, 6e-4), (48, 4e-4), (16, 2e-4), (32, 0)], atol=1e-9)
    assert all(1 <= length <= 2 for _, length in ppo.history.get("imagined", "imagined/rl/avg_length"))
    assert all(value > 0 for _, value in ppo.history.get("imagined", "imagined/disagreement"))
    assert record_of(tmp_path)["components"] == {}
    glossary.assert_all_declared(ppo)
    for n_imagined_steps, message in [(48, "has left imagination"), (0, "began as PPO with n_imagined_steps = 40")]:
        with pytest.raises(UsageError, match=message):
            imagining(small_ppo, env, cartpole_run, tmp_path, n_imagined_steps, n_envs=1)


@pytest.mark.slow
def test_a_cap_beyond_the_real_time_limit_does_not_lengthen_imagined_episodes(corridor_run):
    with imagining(small_ppo, Corridor, corridor_run, None, 32, max_timestep=100, done_fn=lambda *_: False) as ppo:
        ppo.run(0)
    assert ppo.history.get("imagined", "imagined/rl/avg_length") == [(32, Corridor.max_episode_steps)]


@pytest.mark.slow
def test_a_setting_that_changed_in_imagination_has_been_trained_with(cartpole_run, tmp_path):
    cutter = Cutter()
    with imagining(small_ppo, "CartPole-v1", cartpole_run, tmp_path, 32, monitor=cutter) as ppo, cutter.cutting():
        ppo.run(0)
    for _ in range(2):
        with imagining(small_ppo, "CartPole-v1", cartpole_run, tmp_path, 32, max_disagreement=2) as ppo:
            ppo.run(0)
    assert (ppo.phase_steps, [change.name for change in ppo.changes]) == ({"imagined": 32}, ["max_disagreement"])


def test_imagined_transitions_leave_the_replay_buffer_evenly(cartpole_run):
    """Every imagined episode is one step, and so two rows. Its reward is 7, where the real one is 1."""
    options = {"imagined_replay_steps": 64, "imagined_horizon": 1}
    options |= {"reward_fn": lambda before, after: 7.0, "disagreement_penalty": 0}
    with imagining(small_dqn, "CartPole-v1", cartpole_run, None, 32, replay_capacity=200, **options) as dqn:
        counts = []
        for step in range(0, 81, 16):
            dqn.run_until(step)
            rewards = dqn.replay.transitions()["rewards"].tolist()
            assert rewards == sorted(rewards, reverse=True)
            counts.append((rewards.count(7), rewards.count(1)))
    assert counts == [(32, 0), (24, 16), (16, 32), (8, 48), (0, 64), (0, 80)]


RESUMED = {
    "ppo": (small_ppo, {"env_backend": "gymnasium", "memory": "gru", "memory_size": 4, "normalize_rewards": True}),
    "awr": (small_awr, {"imagined_replay_steps": 40, "replay_location": "host", "len_history_for_policy": 2}),
    "simple": (small_simple, {"n_world_model_updates": 3, "n_simulated_envs": 4, "n_simulated_epochs": 1}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", RESUMED)
def test_a_run_resumes_exactly_from_every_part_and_without_the_models_folder(cartpole_run, tmp_path, case):
    (make, options), cutter, places = RESUMED[case], Cutter(), []
    model = shutil.copytree(cartpole_run, tmp_path / "wm")
    with imagining(make, "CartPole-v1", model, tmp_path / "whole", 32, monitor=cutter, **options) as trainer:
        trainer.run_until(48)
        trainer.reset(tmp_path / "broken")
        while trainer.step < 48:
            with cutter.cutting():
                trainer.run_until(48)
            shutil.rmtree(model, ignore_errors=True)
            trainer.reset()
            places.append((trainer.phase_steps["imagined"], trainer.step))
    assert list(dict.fromkeys(places)) == [(16, 0), (32, 0), (32, 16), (32, 32), (32, 48)]
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert events.curves(tmp_path / "broken") == events.curves(tmp_path / "whole")


class Doubter(WorldModel):
    """Adds 1 to a number, pays 10, never ends, and disagrees by a tenth of the number."""

    has_disagreement = True

    def body(self):
        return None

    def reward_scale(self, variables):
        return 2.0

    def imagine(self, variables, past, action, key, temperature):
        return Imagined(past.latest + 1, jnp.full(1, 10.0), jnp.full(1, -jnp.inf), past.latest[:, 0] / 10)


@pytest.mark.parametrize(
    ("settings", "rewards", "cuts"),
    [
        ({}, [8.2, 8, 7.8], [False, False, True]),
        ({"max_disagreement": 0.95, "disagreement_penalty": 0}, [10, 10, 10], [False, True, True]),
        ({"max_disagreement": None, "disagreement_penalty": 3}, [4.6, 4, 3.4], [False] * 3),
    ],
)
def test_disagreement_truncates_and_is_paid_for(settings, rewards, cuts):
    model = Doubter().suited_to((gymnasium.spaces.Box(0, 99, (1,)), gymnasium.spaces.Discrete(2)), 2)
    env = SimulatedEnv(model, {}, starting_among(model, jnp.full((1, 1), 9.0)), SimulationSettings(**settings))
    key, steps = jax.random.key(0), []
    state, _ = env.reset(key)
    for _ in range(3):
        steps.append(env.step(state, jnp.int32(0), key))
        state = steps[-1].state
    np.testing.assert_allclose([step.reward.item() for step in steps], rewards, rtol=1e-6)
    assert [step.truncated.item() for step in steps] == cuts
    assert not any(step.terminated.item() for step in steps)


def test_a_policy_is_shown_bytes_where_the_real_environment_has_them():
    image = gymnasium.spaces.Box(0, 255, (1,), np.uint8)
    model = Doubter().suited_to((image, gymnasium.spaces.Discrete(2)), 2)
    env = SimulatedEnv(model, {}, starting_among(model, jnp.full((1, 1), 254.6)), SimulationSettings(), None, image)
    state, first = env.reset(jax.random.key(0))
    second = env.step(state, jnp.int32(0), jax.random.key(0)).observation
    np.testing.assert_array_equal(np.stack([first, second]), np.uint8([[255], [255]]), strict=True)


def normalized():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda run, _: small_ppo(n_imagined_steps=16), "needs a world model to imagine in"),
        (lambda run, _: small_ppo(imagined_horizon=5), "imagined_horizon would be ignored"),
        (lambda run, _: small_dqn(done_fn=max), "DQN imagines nothing, and done_fn would be ignored"),
        (lambda run, _: imagining(small_ppo, "Acrobot-v1", run), r"observes Box.* here they are Box"),
        (lambda run, _: imagining(small_ppo, normalized, run), "normalizing wrappers"),
        (lambda run, _: imagining(small_ppo, "CartPole-v1", run, imagined_replay_steps=5), "from a replay buffer"),
        (lambda run, _: imagining(small_dqn, "CartPole-v1", run, dataset="log"), "both fill the replay buffer"),
        (lambda run, _: imagining(small_mbpo, "Pendulum-v1", run), "give it as prefill_dataset"),
        (lambda _, run: imagining(small_ppo, Corridor, run, disagreement_penalty=1), "is no ensemble"),
        (lambda _, run: traxel.load_world_model(run).as_env([1], 5, max_disagreement=2), "is no ensemble"),
    ],
)
def test_misuse_is_refused(cartpole_run, corridor_run, use, message):
    with pytest.raises(UsageError, match=message):
        use(cartpole_run, corridor_run)

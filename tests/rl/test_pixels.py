"""Convolutional networks, Atari and MinAtar."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from gymnasium import spaces

import traxel
from tests.support.envs import Counter, Strict
from tests.support.runs import record_of, replay_of, small_dqn, small_ppo
from traxel import UsageError, rl
from traxel._xla.cpu_rewrites import rewritten_for_cpu
from traxel.models import FrameStackMLP, NatureCNN
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.kinds import QNetwork

KEY = jax.random.key(0)


@pytest.mark.parametrize(("shape", "history"), [((4, 84, 84), 1), ((84, 84, 4), 1), ((84, 84), 4), ((84, 84, 1), 4)])
def test_every_layout_gives_the_papers_network(shape, history):
    space, body = spaces.Box(0, 255, shape, np.uint8), BodySettings(len_history_for_policy=history)
    weights, _ = jax.eval_shape(QNetwork(space, spaces.Discrete(4), body, dueling=False).init, KEY)
    assert weights["torso"]["dense"]["kernel"].shape == (7 * 7 * 64, 512)
    assert sum(leaf.size for leaf in jax.tree.leaves(weights)) == 1_686_180


def test_the_network_is_plain_strided_convolution_in_either_layout():
    network, images = (
        NatureCNN((3, 2), (4, 3), (2, 2), 5),
        np.random.default_rng(0).normal(size=(2, 13, 17, 2)).astype("f4"),
    )
    weights = jax.jit(network.init)(KEY, images)["params"]
    x = images
    for name in ("conv_0", "conv_1"):
        kernel = np.asarray(weights[name]["kernel"])
        patches = np.lib.stride_tricks.sliding_window_view(x, kernel.shape[:2], axis=(1, 2))[:, ::2, ::2]
        x = np.maximum(np.einsum("bhwcij,ijco->bhwo", patches, kernel), 0)
    expected = np.maximum(x.reshape(2, -1) @ np.asarray(weights["dense"]["kernel"]), 0)
    for inputs in (images, np.moveaxis(images, -1, 1)):
        np.testing.assert_allclose(jax.jit(network.apply)({"params": weights}, inputs), expected, atol=1e-5)


@pytest.mark.smoke
def test_rewriting_keeps_gradients_and_leaves_only_the_quick_layout():
    network = linen.Sequential(
        [
            linen.remat(linen.Conv)(4, (3, 2), (2, 1)),
            jnp.tanh,
            linen.Conv(2, (2, 2), kernel_dilation=2, feature_group_count=2),
        ]
    )
    images = np.random.default_rng(0).normal(size=(3, 7, 6, 2)).astype("f4")
    weights = jax.jit(network.init)(KEY, images)
    gradient = jax.grad(lambda weights: (jax.jit(network.apply)(weights, images) ** 2).sum())
    plain, quick = jax.jit(gradient), jax.jit(rewritten_for_cpu(gradient, is_looped=True))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 1e-4, 1e-4), plain(weights), quick(weights))

    def layouts(function):
        return {
            line.split("dim_numbers = ")[1].split(", window")[0]
            for line in function.lower(weights).as_text().splitlines()
            if "dim_numbers" in line
        }

    assert layouts(quick) == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"} < layouts(plain)


def test_frame_stack_mlp_sets_the_history(tmp_path):
    with small_ppo(output_dir=tmp_path, model=FrameStackMLP(3, (5,), 6)) as trainer:
        trainer.save()
    policy = traxel.load_policy(tmp_path)
    assert (policy.has_memory, policy.weights["torso/dense_0/kernel"].shape) == (True, (12, 5))
    with pytest.raises(UsageError, match="make the two equal"):
        small_ppo(model=FrameStackMLP(3), len_history_for_policy=2)
    with pytest.raises(UsageError, match="less than its 8x8 kernel"):
        small_ppo(lambda: Strict(spaces.Box(0, 1, (5, 5)), spaces.Discrete(2)), model=NatureCNN)


class ThreeLives(Counter):
    """Each step scores 7 and costs a life."""

    def reset(self, **options):
        return super().reset(**options)[0], {"lives": 3}

    def step(self, action):
        observation, _, *flags, _ = super().step(action)
        return observation, 7.0, *flags, {"lives": 3 - self.count}


@pytest.mark.parametrize("n_workers", [0, 1])
def test_the_learner_sees_clipped_lives_and_reports_are_whole_games(tmp_path, n_workers):
    settings = {"clip_rewards": True, "end_on_life_loss": True, "n_eval_episodes": 1, "n_interactions_per_epoch": 12}
    with small_dqn(ThreeLives, tmp_path, n_workers=n_workers, **settings) as trainer:
        trainer.run(12)
    latest, rows = trainer.history.latest, replay_of(tmp_path)
    assert [latest("rl", f"rl/{tag}")[1] for tag in ("n_trajectories", "avg_return")] == [4, 21]
    assert latest("eval", "eval/raw_reward_mean/temperature_0.0")[1] == 21
    assert (rows["reward"][1::2].tolist(), rows["terminated"][1::2].all()) == ([1] * 12, True)


def test_lives_are_needed_to_end_on_their_loss():
    with small_dqn(Counter, end_on_life_loss=True) as trainer, pytest.raises(UsageError, match=r"info\['lives'\]"):
        trainer.run(1)


@pytest.mark.slow
def test_an_atari_id_gets_the_standard_preprocessing(tmp_path):
    pytest.importorskip("ale_py")
    settings = {"len_history_for_policy": 4, "model": NatureCNN((2,), (8,), (8,), 4), "exploration_rate": 1.0}
    with small_dqn("ALE/Pong-v5", tmp_path, env_backend="gymnasium", **settings) as trainer:
        trainer.run(16)
    rows, source = replay_of(tmp_path), record_of(tmp_path)["source"]
    with gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1)) as env:
        frames = [env.reset(seed=int(source["collector/episode_seed"][1]))[0]]
        frames += [env.step(action)[0] for action in source["collector/actions"][:, 1]]
    np.testing.assert_array_equal(rows["observation"][[2, 3, *range(5, 18, 2)]], frames)
    score = traxel.load_policy(tmp_path).evaluate(n_episodes=1, max_timestep=5, video=tmp_path / "a.gif")
    assert score.lengths == [5]
    with pytest.raises(UsageError, match="Did you mean 'ALE/Pong-v5'"):
        rl.DQN("ALE/Pongg-v5")


@pytest.mark.slow
def test_gymnax_environments_run_compiled_and_their_time_limit_is_a_cut(tmp_path):
    pytest.importorskip("gymnax")
    with small_dqn("Breakout-MinAtar", tmp_path, env_kwargs={"max_steps_in_episode": 4}) as trainer:
        trainer.run(32)
    rows = replay_of(tmp_path)
    assert (trainer.settings["env_backend"], rows["observation"].shape) == ("compiled", (40, 10, 10, 4))
    assert (rows["truncated"].sum(), rows["terminated"].sum()) == (8, 0)
    assert traxel.load_policy(tmp_path).evaluate(n_episodes=2).lengths == [4, 4]
    for name in ("gymnax:Pendulum-v1", "gymnax:Catch-bsuite"):
        with small_ppo(name) as other:
            other.run(16)
        assert other.history.latest("train", "train/n_optimizer_steps") == (16, 4)

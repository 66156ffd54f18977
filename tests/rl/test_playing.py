"""Evaluating a loaded policy, and recording videos of it."""

import io

import av
import gymnasium
import numpy as np
import pytest
from PIL import Image, ImageSequence

import traxel
from tests.support import events
from tests.support.envs import Counter, Faulty
from tests.support.runs import small_ppo
from traxel import RunError, UsageError
from traxel.rl.evaluation import video_files
from traxel.seeds import derive_seed


class Drawn(Counter):
    """Is drawn in a grey that tells the step, on a canvas with odd sides."""

    def __init__(self, render_mode=None, fps=10, **options):
        super().__init__(**options)
        self.render_mode, self.metadata = render_mode, {"render_fps": fps}

    def render(self):
        return np.full((15, 21, 3), 16 * self.count, np.uint8)


def shown(gif):
    with Image.open(gif) as picture:
        return [(int(np.array(f.convert("L"))[0, 0]), f.info["duration"]) for f in ImageSequence.Iterator(picture)]


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counter")
    with small_ppo(Counter, folder, clip_rewards=True) as trainer:
        trainer.save()
    return traxel.load_policy(folder)


def test_returns_are_raw_and_the_cap_cuts(counter):
    score = counter.evaluate(Counter, n_episodes=2, env_kwargs={"length": 9, "reward": 2.5}, max_timestep=4)
    assert score == (10, 0, [10, 10], [4, 4], "Counter", 2, {}, None)
    with pytest.raises(RunError, match=r"Episode 1 .* not finite"):
        counter.evaluate(lambda: Faulty("reward", at=7))


def test_the_runs_own_environment_is_gymnasiums_with_its_arguments(tmp_path, monkeypatch):
    with small_ppo("Pendulum-v1", tmp_path / "port") as trainer:
        trainer.save()
    with small_ppo("Pendulum-v1", tmp_path / "short", env_kwargs={"max_episode_steps": 7}) as trainer:
        trainer.save()
    policy, seeds = traxel.load_policy(tmp_path / "port"), []
    reset = gymnasium.wrappers.TimeLimit.reset
    monkeypatch.setattr(
        gymnasium.wrappers.TimeLimit, "reset", lambda env, **k: seeds.append(k["seed"]) or reset(env, **k)
    )
    score = policy.evaluate(n_episodes=1, seed=5)
    with gymnasium.make("Pendulum-v1") as env:
        observation, total = env.reset(seed=seeds[0])[0], 0
        for _ in range(200):
            observation, reward, *_ = env.step(policy(observation))
            total += reward
    assert score.returns == [pytest.approx(total, rel=1e-6)]
    assert policy.evaluate(n_episodes=3, seed=5).returns[0] == score.mean != policy.evaluate(n_episodes=1).mean
    assert policy.evaluate(n_episodes=1, seed=5, temperature=1).mean != score.mean
    seeds.clear()
    assert (policy.evaluate(n_episodes=2, env_backend="compiled").lengths, seeds) == ([200, 200], [])
    assert traxel.load_policy(tmp_path / "short").evaluate(
        "Pendulum-v1", n_episodes=1, env_kwargs={"g": 1.0}
    ).lengths == [7]


@pytest.mark.slow
def test_a_loaded_hopper_scores_exactly_as_it_did_in_training(tmp_path):
    pytest.importorskip("mujoco")
    settings = {"n_envs": 1, "n_interactions_per_epoch": 512, "batch_size": 64, "n_eval_episodes": 3}
    with small_ppo("Hopper-v5", tmp_path, normalize_observations=True, learning_rate=0.003, **settings) as trainer:
        trainer.run(8192)
    step, in_training = trainer.history.latest("eval", "eval/raw_reward_mean/temperature_0.0")
    assert (
        traxel.load_policy(tmp_path).evaluate(n_episodes=3, seed=derive_seed(0, "evaluation", step)).mean == in_training
    )


def test_a_gif_shows_every_state_of_the_first_episodes_in_real_time(counter, tmp_path):
    counter.evaluate(Drawn, n_episodes=3, video=tmp_path / "a.gif", n_video_episodes=2)
    assert shown(tmp_path / "a.gif") == [(0, 100), (16, 100), (32, 100), (48, 100)] * 2
    counter.evaluate(Drawn, video=tmp_path / "fast.gif", env_kwargs={"fps": 100, "length": 5})
    assert shown(tmp_path / "fast.gif") == [(0, 20), (32, 20), (64, 20)]


def test_a_gif_is_whole_or_refused(counter, tmp_path, monkeypatch):
    monkeypatch.setattr(video_files, "MAX_GIF_PIXELS", 4 * 15 * 21)
    counter.evaluate(Drawn, video=tmp_path / "a.gif")
    with pytest.raises(UsageError, match=r"A GIF holds 4 frames .* \.mp4"):
        counter.evaluate(Drawn, video=tmp_path / "b.gif", env_kwargs={"length": 4})
    assert [(path.name, len(shown(path))) for path in tmp_path.iterdir()] == [("a.gif", 4)]


def test_a_video_is_replaced_only_if_that_is_asked_for(counter, tmp_path):
    counter.evaluate(Drawn, video=tmp_path / "a.gif")
    with pytest.raises(UsageError, match="overwrite"):
        counter.evaluate(Drawn, video=tmp_path / "a.gif", env_kwargs={"length": 1})
    assert len(shown(tmp_path / "a.gif")) == 4
    counter.evaluate(Drawn, video=tmp_path / "a.gif", env_kwargs={"length": 1}, overwrite=True)
    assert len(shown(tmp_path / "a.gif")) == 2


def test_an_mp4(counter, tmp_path):
    counter.evaluate(Drawn, video=tmp_path / "a.MP4")
    with av.open(tmp_path / "a.MP4") as video:
        assert video.streams.video[0].average_rate == 10
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert [frame.mean() for frame in frames] == pytest.approx([0, 16, 32, 48], abs=4)
    assert frames[0].shape == (16, 22, 3)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (None, {}, "Pass it as `env`"),
        ("CartPole-v1", {}, "must have the spaces of the policy"),
        (Counter, {"n_episode": 3}, "Did you mean 'n_episodes'"),
        (Counter, {"n_episodes": 0}, "n_episodes must be a whole number"),
        (Counter, {"video": "a.gif"}, "render_mode is 'rgb_array'"),
        (Drawn, {"video": "a.avi"}, r"must end in \.gif or \.mp4"),
        (Drawn, {"n_video_episodes": 2}, "would be ignored"),
        (Drawn, {"video": "a.gif", "env_kwargs": {"length": None}}, None),
    ],
)
def test_bad_input_leaves_no_file(counter, tmp_path, monkeypatch, env, settings, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError if message else TypeError, match=message):
        counter.evaluate(env, **settings)
    assert list(tmp_path.iterdir()) == []


def test_videos_in_tensorboard_show_gymnasiums_drawing_of_a_compiled_run(tmp_path):
    with small_ppo("Pendulum-v1", tmp_path, n_eval_episodes=1, eval_every_n=1, eval_video_steps=5) as trainer:
        trainer.run(32)
    videos = events.read(tmp_path / "eval").Images("eval/episode/temperature_0.0")
    assert trainer.settings["env_backend"] == "compiled"
    assert [(video.step, video.width) for video in videos] == [(16, 500), (32, 500)]
    assert sum(duration for _, duration in shown(io.BytesIO(videos[0].encoded_image_string))) == 200  # 6 at 30 a second
    with pytest.raises(UsageError, match="render_mode"):
        small_ppo(Counter, n_eval_episodes=1, eval_video_steps=5)

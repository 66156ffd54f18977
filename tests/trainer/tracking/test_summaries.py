"""What TensorBoard shows of a run that was killed, resumed, changed or branched."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys

import fsspec
import pytest

from tests.support import events, real_folders
from tests.support.runs import files_of, python_environment, small_loop, small_ppo
from traxel import RunError, UsageError, models, supervised
from traxel.jaxboard import SummaryWriter


class DiesAt23(supervised.TrainingStepCallback):
    """Logs to a folder that no later start opens."""

    def call_at(self, step):
        return True

    def on_step_end(self, step):
        self.loop.writer("own/deep").scalar("x", step, step)
        if step == 23:
            raise ZeroDivisionError


def die_past_step_10(folder):
    with small_loop(folder, callbacks=[DiesAt23], save_every_seconds=None, checkpoint_highest=None) as loop:
        loop.run(10)
        loop.writer("eval").scalar("added after the save", 1, 10)
        with pytest.raises(ZeroDivisionError):
            loop.run(20)
    return loop


@pytest.fixture(scope="module")
def dead_run(tmp_path_factory):
    die_past_step_10(folder := tmp_path_factory.mktemp("dead") / "run")
    return folder


def steps_of(folder, tag, pattern="*tfevents*"):
    return [step for name, step, _ in events.stored(folder, pattern) if name == tag]


@pytest.mark.parametrize("scheme", ["", real_folders.SCHEME, "memory://"])
def test_a_resume_sets_the_dead_points_aside_in_every_subfolder(dead_run, tmp_path, scheme):
    run, memory = shutil.copytree(dead_run, tmp_path / "run"), fsspec.filesystem("memory")
    if scheme == "memory://":
        memory.put(str(run), str(run), recursive=True)
    with small_loop(f"{scheme}{run}", eval_frequency=12, task={"batch_size": 4}) as loop:
        assert loop.step == 10
        loop.run_until(24)
    if scheme == "memory://":
        shutil.rmtree(run)
        memory.get(str(run), str(run), recursive=True)
    for folder, tag in [("train", "metrics/loss"), ("eval", "metrics/accuracy"), ("timing", "timing/epoch")]:
        assert steps_of(run / folder, tag) == [5, 10, 12, 24]
        assert steps_of(run / folder, tag, "abandoned.*") == [15, 20]
    assert steps_of(run / "own/deep", "x") == [*range(1, 11)]
    assert steps_of(run / "own/deep", "x", "abandoned.*") == [*range(11, 24)]
    assert steps_of(run / "eval", "added after the save") == [10]
    assert steps_of(run / "train", "settings_changes") == [11]
    assert steps_of(run, "Overview/accuracy/eval") == [5, 10, 12, 24]
    assert events.hparams(run)["batch_size"] == 4


def test_a_start_that_is_refused_or_only_evaluates_hides_nothing(dead_run, tmp_path):
    run = shutil.copytree(dead_run, tmp_path / "run")
    before, shown = files_of(run), events.curves(run)
    with pytest.raises(UsageError):
        small_loop(run, model=models.MLP((9, 3)))
    with small_loop(run, callbacks=[DiesAt23], save_every_seconds=None) as loop:
        loop.evaluate()
        loop.writer("train")
    assert files_of(run).items() >= {name: data for name, data in before.items() if "tfevents" in name}.items()
    assert (events.curves(run), list(run.rglob("abandoned.*"))) == (shown, [])


def test_a_resume_leaves_the_users_folders_and_runs_inside_alone(dead_run, tmp_path):
    run = shutil.copytree(dead_run, tmp_path / "run")
    shutil.copytree(dead_run, run / "others/inner")
    shutil.copytree(dead_run / "train", run / "others/without_checkpoints/train")
    with SummaryWriter(run / "others/by_episode", start_step=0) as writer:
        writer.scalar("x", 1, step=500)
    before = files_of(run / "others")
    with small_loop(run) as loop:
        loop.run(1)
        with pytest.raises(UsageError, match="belongs to another run"):
            loop.writer("others/inner/train")
    assert files_of(run / "others") == before


def test_a_resume_takes_embeddings_back_too(tmp_path):
    with small_loop(tmp_path) as loop:
        loop.run(5)
        for step in (5, 8):
            loop.writer("own").embedding("points", [[0, 1], [1, 0]], step)
    with small_loop(tmp_path) as loop:
        loop.run(1)
    listed = (tmp_path / "own/projector_config.pbtxt").read_text()
    assert ("step 5" in listed, "step 8" in listed) == (True, False)


def test_a_writer_does_not_make_a_moved_folder_again(tmp_path):
    with small_loop(tmp_path / "run") as loop:
        (tmp_path / "run").rename(tmp_path / "moved")
        with pytest.raises(RunError, match="moved or deleted"):
            loop.writer("samples")
        (tmp_path / "moved").rename(tmp_path / "run")


def test_inherited_points_keep_their_wall_times(dead_run, tmp_path):
    with small_loop(tmp_path, resume_from=dead_run / "checkpoints/10") as loop:
        loop.evaluate()
        loop.run(5)
    for folder in ("train", "eval"):
        parent, branch = (events.read(run / folder).Scalars("metrics/loss") for run in (dead_run, tmp_path))
        assert branch[:2] == parent[:2]
        assert [point.step for point in branch] == [5, 10, 15]


KILLED_PPO = """
import os, sys
from tests.support.runs import small_ppo
from tests.trainer.tracking.test_summaries import EVALUATING

with small_ppo("CartPole-v1", sys.argv[1], **EVALUATING) as trainer:
    trainer.run(32)
    for _ in range(4):
        trainer.train_epoch()
    os.kill(os.getpid(), 9)
"""
EVALUATING = {"n_eval_episodes": 1, "eval_every_n": 1, "eval_video_steps": 2, "save_every_seconds": None}


@pytest.mark.slow
def test_a_real_tensorboard_shows_exactly_the_history(tmp_path):
    """With each loader, one server runs through the resume, and another starts after it."""
    run, video = tmp_path / "run", "eval/episode/temperature_0.0"
    killed = subprocess.run([sys.executable, "-c", KILLED_PPO, run], env=python_environment(), capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr.decode()

    def steps(ask, plugin):
        """Of each curve, or each series of images."""
        key = "step" if plugin == "images" else 1
        return {
            (mode, tag): [point[key] for point in ask(f"plugin/{plugin}/{plugin}", run=mode, tag=tag)]
            for mode, tags in ask(f"plugin/{plugin}/tags").items()
            for tag in tags
        }

    with contextlib.ExitStack() as servers:

        def start_both():
            flag = "--reload_interval=1"
            return [servers.enter_context(events.tensorboard(run, fast, flag)) for fast in ("auto", False)]

        running = start_both()
        for ask in running:
            events.wait_for(lambda ask=ask: 96 in steps(ask, "images").get(("eval", video), ()))
        with small_ppo("CartPole-v1", run, n_interactions_per_epoch=128, n_eval_episodes=1) as trainer:
            assert trainer.step == 32
            trainer.run(128)
            history = trainer.history
        expected = {("timing", "timing/epoch"): [16, 32, 160]} | {
            (mode, tag): [step for step, _ in history.get(mode, tag)]
            for mode in history.modes
            for tag in history.metrics_for_mode(mode)
        }
        started_later = start_both()
        for ask in running + started_later:
            events.wait_for(lambda ask=ask: steps(ask, "scalars").items() >= expected.items())
            assert steps(ask, "images") == {("eval", video): [16, 32]}
        request = json.dumps({"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9})
        for ask in started_later:
            (session,) = ask("plugin/hparams/session_groups", request=request)["sessionGroups"]
            assert session["hparams"]["n_interactions_per_epoch"] == 128

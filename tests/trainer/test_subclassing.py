"""The public methods are the real path, and a new kind of training needs two of them."""

import functools
import shutil
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import events
from tests.support.runs import assert_identical, assert_same_run, files_of, record_of, small_awr, small_loop
from traxel import RunError, UsageError, extend, models, rl, supervised, train_group
from traxel.rl.algorithms.ppo.settings import PPOSettings
from traxel.rl.algorithms.ppo.trainer import solve_by_ppo
from traxel.trainer import Learner, Metric, Trainer, reduce_on_plateau
from traxel.trainer.storage.local import LocalStorage

SMALL = {"model": models.MLP((8,), "tanh", out_activation=True), "n_envs": 2, "n_interactions_per_epoch": 16}
SMALL |= {"batch_size": 8, "n_passes": 2, "n_eval_episodes": 0}


class Spy:
    """Notes each call of the four methods, with the step at which it began."""

    calls = ()

    def note(self, method):
        self.calls += ((method, self.step),)

    def reset(self, output_dir=None):
        self.note("reset")
        super().reset(output_dir)

    def train_epoch(self):
        self.note("train_epoch")
        super().train_epoch()

    def evaluate(self):
        self.note("evaluate")
        return super().evaluate()

    def save(self):
        self.note("save")
        super().save()


class SpyAwr(Spy, rl.AWR):
    pass


class SpyPpo(Spy, rl.PPO):
    pass


class Halving(Trainer):
    """Its one weight halves at each step."""

    def __init__(self, output_dir=None, **settings):
        super().__init__(output_dir, **{"eval_frequency": 3, "random_seed": 0} | settings)

    def init_learner(self, key):
        return Learner({"w": jnp.float32(64)}, (), ())

    def train_step(self, key, clock):
        w = self.learner.weights["w"] / 2
        self.learner = self.learner._replace(weights={"w": w})
        return {"w": w, "training/w": w, "summed": w}

    def measure(self, key):
        return {"distance": abs(self.learner.weights["w"] - 1), "picture": np.eye(2)}


class Declaring(Halving):
    declared_metrics = (Metric("distance", mode="eval"), Metric("summed", mode="sums", reduction="sum"))


def test_a_subclass_of_awr_has_each_override_called(tmp_path, monkeypatch):
    monkeypatch.setattr(rl, "AWR", SpyAwr)
    with small_awr(output_dir=tmp_path, n_eval_episodes=1, eval_every_n=2, save_every_seconds=None) as awr:
        awr.run(48)
    assert awr.calls == (
        *(("reset", 0), ("train_epoch", 0), ("save", 16)),
        *(("train_epoch", 16), ("evaluate", 32)),
        *(("train_epoch", 32), ("evaluate", 48), ("save", 48)),
    )


def test_runs_that_share_a_program_go_through_their_overrides_too(tmp_path, messages):
    made = []

    def make(**settings):
        made.append(SpyPpo("CartPole-v1", **SMALL, save_every_seconds=None, **settings))
        return made[-1]

    train_group(make, tmp_path, 32, n_seeds=2, random_seed=0)
    assert "2 runs in one program" in messages.text
    calls = ("reset", 0), ("train_epoch", 0), ("save", 16), ("train_epoch", 16), ("evaluate", 32), ("save", 32)
    assert [each.calls for each in made] == [calls, calls]


def test_a_direct_call_enters_an_override_once():
    with type("Watched", (Spy, Halving), {})() as trainer:
        trainer.train_epoch()
    assert trainer.calls == (("reset", 0), ("train_epoch", 0), ("evaluate", 3), ("save", 3))


def test_training_goes_on_while_an_overridden_save_is_written(tmp_path, monkeypatch):
    has_gone_on, waits, write = threading.Event(), [], LocalStorage.write

    class Overlapping(Spy, Halving):
        def train_epoch(self):
            super().train_epoch()
            if self.step == 6:
                has_gone_on.set()

    with Overlapping(tmp_path) as trainer:
        monkeypatch.setattr(LocalStorage, "write", lambda *args: waits.append(has_gone_on.wait(30)) or write(*args))
        trainer.run(6)
    assert ("save", 3) in trainer.calls
    assert set(waits) == {True}


def test_an_override_of_save_can_wait_for_its_file(tmp_path):
    seen = []

    class Uploading(Halving):
        def save(self):
            super().save()
            self.wait_for_save()
            seen.append((self.step, record_of(self.output_dir)["step"]))

    with Uploading(tmp_path, save_every_steps=2) as trainer:
        trainer.run(5)
    assert seen == [(2, 2), (3, 3), (4, 4), (5, 5)]


def test_a_checkpoint_holds_what_an_override_did_after_the_epoch(tmp_path):
    class Counting(Halving):
        n_epochs = 0

        def train_epoch(self):
            super().train_epoch()
            self.n_epochs += 1
            self.log_summary({"n_epochs": self.n_epochs}, "mine")

        def get_state(self):
            return self.n_epochs

        def set_state(self, state):
            self.n_epochs = state

    with Counting(tmp_path / "whole", checkpoints_at=[6]) as trainer:
        trainer.run(12)
        trainer.reset(tmp_path / "new")
        assert trainer.n_epochs == 0
    with Counting(tmp_path / "branch", resume_from=tmp_path / "whole/checkpoints/6") as trainer:
        trainer.run_until(12)
    assert trainer.history.get("mine", "n_epochs") == [(3, 1), (6, 2), (9, 3), (12, 4)]


def test_an_override_sees_the_metrics_of_the_rl_epoch_that_it_ran():
    seen = []

    class Looking(rl.PPO):
        def train_epoch(self):
            super().train_epoch()
            seen.append(self.history.latest("rl", "rl/n_trajectories")[0])

    with Looking("CartPole-v1", **SMALL) as ppo:
        ppo.run(48)
    assert seen == [16, 32, 48]


@pytest.mark.parametrize("method", ["reset", "train_epoch", "save"])
def test_an_override_that_skips_the_base_is_told_so(method, tmp_path):
    kind = type("Skipping", (Halving,), {method: lambda self, *arguments: None})
    with (
        pytest.raises(UsageError, match=rf"Skipping.{method} has .* Call super\(\).{method}"),
        kind(tmp_path) as trainer,
    ):
        trainer.run(3)


def test_a_writer_is_borrowed(tmp_path):
    with small_loop(tmp_path) as loop:
        loop.run(5)
        with loop.writer("train") as writer:
            writer.scalar("mine", 1.0, 5)
        assert events.scalars(tmp_path / "train")["mine"] == [(5, 1)]
        loop.run(5)
    assert [step for step, _ in events.scalars(tmp_path / "train")["metrics/loss"]] == [5, 10]
    with pytest.raises(UsageError, match="closed"):
        writer.scalar("mine", 2.0)


def test_an_override_of_reset_opens_its_writer_in_each_folder(tmp_path):
    class Writing(Halving):
        def reset(self, output_dir=..., init_checkpoint=None):
            super().reset(output_dir, init_checkpoint)
            self.own_writer = self.writer("opt")

        def train_epoch(self):
            super().train_epoch()
            self.own_writer.scalar("w", self.learner.weights["w"], self.step)

    with Writing(tmp_path / "a") as trainer:
        trainer.run(3)
        trainer.reset(tmp_path / "b")
        trainer.run(6)
    assert [events.scalars(tmp_path / name / "opt")["w"] for name in "ab"] == [[(3, 8)], [(3, 8), (6, 1)]]


def test_the_base_constructor_takes_flat_keywords_as_traxs_did(tmp_path):
    class Own(rl.PolicyBasedTrainer):
        def __init__(self, env, folder, **kwargs):
            rl.PolicyBasedTrainer.__init__(self, env, env, folder, **kwargs)

        def solve(self, problem):
            return solve_by_ppo(problem, PPOSettings(batch_size=8, n_passes=2), 16)

    with Own("CartPole-v1", tmp_path, model=SMALL["model"], n_envs=2, n_eval_episodes=1, random_seed=3) as trainer:
        assert (trainer.observation_space.shape, trainer.action_space.n) == ((4,), 2)
        trainer.run(16)
    assert [record_of(tmp_path)["settings"][name] for name in ("n_envs", "random_seed")] == [2, 3]


def test_a_new_kind_of_training_has_its_metrics_reduced_as_declared(tmp_path):
    with Declaring(tmp_path, checkpoint_lowest="distance") as trainer:
        trainer.run(8)
    # w is 32, 16, 8; then 4, 2, 1; then 1/2, 1/4.
    assert trainer.history.get("train", "w") == [(3, 56 / 3), (6, 7 / 3), (8, 0.375)]
    assert trainer.history.get("train", "training/w") == [(3, 8), (6, 1), (8, 0.25)]
    assert trainer.history.get("sums", "summed") == [(3, 56), (6, 7), (8, 0.75)]
    assert trainer.best_checkpoints == {"lowest": {"metric": "distance", "value": 0, "step": 6}}
    assert record_of(tmp_path / "checkpoints/lowest")["weights"] == {"w": 1}
    assert [image.step for image in events.read(tmp_path / "eval").Images("picture")] == [3, 6, 8]


def test_a_resume_in_mid_epoch_keeps_the_epochs_metrics(tmp_path):
    with Halving(tmp_path / "whole", checkpoints_at=[4]) as trainer:
        trainer.run(9)
    with Halving(tmp_path / "branch", resume_from=tmp_path / "whole/checkpoints/4") as trainer:
        trainer.run_until(9)
    assert trainer.history.get("train", "w")[1] == (6, 7 / 3)
    assert_same_run(tmp_path / "whole", tmp_path / "branch")


def returning(metrics):
    def train_step(self, key, clock):
        return metrics(self.step)

    return type("Returning", (Halving,), {"train_step": train_step})


def test_a_loss_that_is_not_finite_is_never_saved(tmp_path):
    kind = returning(lambda step: {"my_loss": np.nan if step == 5 else 1, "other": np.nan})
    with (
        pytest.raises(RunError, match=r"step 5\b.*my_loss|my_loss.*step 5\b"),
        kind(tmp_path, save_every_steps=1) as trainer,
    ):
        trainer.run(9)
    assert record_of(tmp_path)["step"] == 4


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (returning(lambda step: 1.0), "train_step must return a dict"),
        (returning(lambda step: {"a": np.ones(3)}), r"'a' must be one number, but is float64\[3\]"),
        (type("Bad", (Halving,), {"init_learner": lambda self, key: {}}), "must return a traxel.trainer.Learner"),
        (type("Bad", (Halving,), {"measure": lambda self, key: 1.0}), "measure must return a dict"),
        (type("Bad", (Halving,), {"measure": lambda self, key: self.evaluate()}), "measure cannot call evaluate"),
        (type("Bad", (Halving,), {"declared_metrics": ["distance"]}), "must be a list of traxel.trainer.Metric"),
        (type("Bad", (Halving,), {"train_epoch": lambda self: self.run(1)}), "while the trainer is running"),
        (functools.partial(Halving, checkpoint_lowest="distance"), "name it in the declared_metrics"),
        (functools.partial(Halving, eval_frequncy=2), "eval_frequency"),
    ],
)
def test_mistakes_in_a_subclass(kind, message):
    with pytest.raises(UsageError, match=message), kind() as trainer:
        trainer.run(3)


def test_a_subclass_whose_reset_fails_frees_its_folder(tmp_path):
    class Failing(Halving):
        def reset(self, output_dir):
            super().reset(output_dir)
            raise UsageError("No.")

    with pytest.raises(UsageError, match="No"):
        Failing(tmp_path)
    assert set(files_of(tmp_path)) <= {".lock"}
    Halving(tmp_path).close()


def test_a_warm_start_is_evaluated_at_step_0_once_and_trains_as_without(tmp_path):
    with Halving(tmp_path / "source") as source:
        source.run(2)
    assert source.history.get("eval", "distance") == [(2, 15)]
    stopping = supervised.EarlyStopping(highest="distance", patience=1)
    with Declaring(tmp_path / "warm", init_checkpoint=tmp_path / "source", callbacks=stopping) as trainer:
        shutil.copytree(tmp_path / "warm", tmp_path / "killed", ignore=shutil.ignore_patterns(".lock"))
        trainer.train_epoch()
        trainer.run_until(9)
        # The start's 15 is the highest, and is not what training has to beat.
        assert trainer.history.get("eval", "distance") == [(0, 15), (3, 1), (6, 0.75)]
        whole = trainer.history.to_dict()
        trainer.reset(tmp_path / "killed")
        trainer.run_until(9)
        assert_identical(trainer.history.to_dict(), whole)


class Shifting(Declaring):
    """Adds 1 before each epoch and doubles after it."""

    def change(self, function):
        if not self.is_in_mid_epoch:
            self.learner = self.learner._replace(weights={"w": function(self.learner.weights["w"])})

    def train_epoch(self):
        self.change(lambda w: w + 1)
        super().train_epoch()
        self.change(lambda w: 2 * w)
        return "result"


def test_an_epoch_that_is_called_directly_or_in_parts_is_saved_whole(tmp_path):
    with Shifting(tmp_path) as trainer:
        assert trainer.train_epoch() == "result"
        assert record_of(tmp_path)["weights"] == {"w": 65 / 4}
        trainer.run(1)
        trainer.reset()
        trainer.run(2)
    assert record_of(tmp_path)["weights"] == {"w": (65 / 4 + 1) / 4}


def test_the_clock_and_signals_wait_for_the_end_of_an_overridden_epoch(tmp_path):
    class Signalled(Spy, Halving):
        def train_step(self, key, clock):
            if self.step == 4:
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), Signalled(tmp_path, save_every_seconds=1e-9) as trainer:
        trainer.run(9)
    assert [step for method, step in trainer.calls if method == "save"] == [3, 6]


def test_weights_that_change_after_they_scored_best_are_not_saved_as_the_best(tmp_path):
    with (
        pytest.raises(UsageError, match="scored best at step 3 have changed"),
        Shifting(tmp_path, checkpoint_lowest="distance") as trainer,
    ):
        trainer.run(3)
    assert not (tmp_path / "checkpoints/lowest").exists()


def test_a_warm_start_that_fails_at_once_takes_other_weights(tmp_path):
    for n_steps in (1, 2):
        with Halving(tmp_path / str(n_steps)) as source:
            source.run(n_steps)
    failing = type("Failing", (Declaring,), {"train_step": lambda *arguments: 1 / 0})
    with (
        pytest.raises(ZeroDivisionError),
        failing(tmp_path / "run", init_checkpoint=tmp_path / "1", checkpoint_lowest="distance") as trainer,
    ):
        trainer.run(3)
    with Declaring(tmp_path / "run", init_checkpoint=tmp_path / "2", checkpoint_lowest="distance") as trainer:
        assert trainer.state.weights == {"w": 16}


def test_a_stop_before_the_first_step_of_a_resume_ends_the_run(tmp_path):
    class Stopping(Halving):
        def train_epoch(self):
            if self.epoch == 2:
                self.stop("Enough.")
            super().train_epoch()

    with Stopping(tmp_path) as trainer:
        trainer.train_epoch()
        trainer.train_epoch()
    with Stopping(tmp_path) as trainer:
        trainer.run_until(99)
    assert (record_of(tmp_path)["stop_reason"], record_of(tmp_path / "snapshots/6")["step"]) == ("Enough.", 6)


def test_a_plateau_of_a_train_metric_needs_no_measure_and_moves_an_attribute():
    class Flat(Halving):
        declared_metrics = (Metric("level"),)
        measure = Trainer.measure

        def __init__(self, **settings):
            self.rates = {"own": reduce_on_plateau(1.0, lowest="level", patience=1)}
            super().__init__(**settings)

        def train_step(self, key, clock):
            return {"level": 1, "training/rate": extend.value_at(self.rates["own"], clock)}

    with Flat(callbacks=supervised.EarlyStopping(lowest="level", patience=3)) as trainer:
        trainer.run(99)
    assert trainer.history.get("train", "training/rate") == [(3, 1), (6, 1), (9, 0.5), (12, 0.25)]


def test_a_metric_may_be_an_array_that_the_next_step_reuses():
    class Donating(Halving):
        halve = staticmethod(jax.jit(lambda learner: jax.tree.map(lambda w: w / 2, learner), donate_argnums=0))

        def train_step(self, key, clock):
            self.learner = self.halve(self.learner)
            return self.learner.weights

    with Donating() as trainer:
        trainer.run(3)
    assert trainer.history.get("train", "w") == [(3, 56 / 3)]


def drifting(self, key, clock):
    self.learner = self.learner._replace(weights={"w": np.float64(1)})


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"train_step": drifting}, r"w: float64\[\] now, float32\[\] at first"),
        ({"get_state": lambda self: 1}, "only one of get_state and set_state"),
        ({"get_state": lambda self: self.n, "set_state": print}, "get_state is first called before the first reset"),
    ],
)
def test_state_that_could_not_be_resumed_is_refused(members, message, tmp_path):
    with pytest.raises(UsageError, match=message), type("Bad", (Halving,), members)(tmp_path) as trainer:
        trainer.run(3)

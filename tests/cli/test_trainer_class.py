"""The binaries run a trainer of the user's own, and take callbacks for any."""

import functools
from pathlib import Path

import pytest

from tests.support.runs import blobs, files_of, record_of
from tests.support.subclasses import OwnLoop
from traxel import models, supervised

OWN = ["train.trainer_class=@Shrinking", "train.steps=4"]
# The sizes of `small_ppo`.
PPO = """
train_rl.env_name='CartPole-v1' train_rl.steps=64 train_rl.random_seed=0 PPO.n_envs=2 PPO.n_interactions_per_epoch=16
PPO.batch_size=8 PPO.n_passes=2 PPO.model=@MLP MLP.layer_widths=(8,) MLP.activation_fn='tanh' MLP.out_activation=True
PPO.n_eval_episodes=1 PPO.eval_every_n=1
""".split()  # noqa: SIM905


@pytest.fixture
def run(traxel):
    def start(*bindings, command="train", flags=()):
        flags = ["--import=tests.support.subclasses", *flags, *(f"--config={each}" for each in bindings)]
        return traxel(command, "--output_dir=run", *flags)

    return start


def sizes(folder="run"):
    curve = record_of(folder)["history"]["eval"]["size"]
    return dict(zip(curve["steps"].tolist(), curve["values"].tolist(), strict=True))


@pytest.mark.parametrize(
    ("bindings", "steps"),
    [
        ([], [2, 4, 6]),
        (["Shrinking.eval_frequency=3", "Shrinking.random_seed=5"], [3, 4, 6]),
        (["Trainer.eval_frequency=3"], [3, 4, 6]),
        (["train.eval_frequency=100"], [4, 6]),
    ],
)
def test_a_new_kind_of_trainer_keeps_its_own_settings_through_a_resume(run, bindings, steps):
    result = run(*OWN, *bindings)
    assert result.err == ""
    assert [line.split() for line in result.out.splitlines() if line.startswith("  eval")] == [["eval", "size", "4"]]
    assert "own_loss" in result.out
    assert run("train.steps=6").status == 0
    assert sizes() == {step: 64 / 2**step for step in steps}
    assert [change["name"] for change in record_of("run")["changes"]] == ["train.steps"]


def test_a_binding_for_train_replaces_a_files_for_the_class(run):
    Path("own.gin").write_text("Shrinking.eval_frequency = 3")
    Path("top.gin").write_text("import tests.support.subclasses\ninclude 'own.gin'")
    assert run(*OWN, "train.eval_frequency=1", flags=["--config_file=top.gin"]).err == ""
    assert list(sizes()) == [1, 2, 3, 4]


def test_a_new_kind_of_trainer_has_seeds_and_sweeps(run):
    result = run(*OWN, flags=["--n_seeds=2", "--sweep=Shrinking.factor=[0.5, 0.25]"])
    assert (result.err, "eval size" in result.out) == ("", True)
    assert sorted(sizes(each.parent)[4] for each in Path("run").glob("*/*/model.pkl")) == [0.25, 0.25, 4, 4]


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("train.model=@MLP", "model would be ignored, because Shrinking is no Loop"),
        ("train.max_gradient_norm=1", "max_gradient_norm would be ignored"),
        ("train.train_sample_size=5", "train gives Shrinking train_sample_size, which the constructor of Trainer"),
        ("train.trainer_class=@ClosedShrinking", "train gives ClosedShrinking monitor"),
        ("train.trainer_class=@PPO", "trains by reinforcement. Use train_rl."),
        ("train.trainer_class=@Trainer", "trainer_class must be Loop, or a subclass of Trainer with all its methods"),
        ("Loop.eval_frequency=3", "Loop.eval_frequency has no effect"),
    ],
)
def test_what_a_new_kind_of_trainer_cannot_use_is_refused(run, binding, message):
    result = run(*OWN, binding)
    assert (result.status, files_of("run")) == (2, {})
    assert message in result.err


@pytest.mark.parametrize("kind", [[], ["train.trainer_class=@OwnLoop"]], ids=["Loop", "a subclass"])
def test_a_loop_gets_the_tasks_and_the_bindings_of_its_bases(run, kind):
    data = ["train.inputs=@small_inputs", "train.model=@MLP", "MLP.layer_widths=(8, 3)", "train.steps=4"]
    assert run(*data, *kind, "Loop.eval_frequency=3", "Trainer.n_checkpoints_to_keep=1").err == ""
    assert run("train.steps=6").status == 0
    record = record_of("run")
    assert record["history"]["eval"]["metrics/loss"]["steps"].tolist() == [3, 4, 6]
    assert record["settings"]["n_checkpoints_to_keep"] == 1
    assert [change["name"] for change in record["changes"]] == ["train.steps"]


def test_in_python_train_leaves_the_class_its_defaults_and_its_partial():
    kind = functools.partial(OwnLoop, note="mine", n_checkpoints_to_keep=1)
    loop = supervised.train(None, models.MLP((8, 3)), supervised.Inputs(blobs()), steps=0, trainer_class=kind)
    assert [loop.settings[name] for name in ("eval_frequency", "note", "n_checkpoints_to_keep")] == [2, "mine", 1]


@pytest.mark.parametrize(
    ("bindings", "step", "reason"),
    [
        (["PPO.stop_at_return=1"], 16, "has reached 1."),
        (["Trainer.callbacks=[@StopAt]", "StopAt.step=32"], 32, "That is enough."),
    ],
)
def test_rl_takes_callbacks(run, bindings, step, reason):
    result = run(*PPO, *bindings, command="train-rl")
    assert (result.err, record_of("run")["step"]) == ("", step)
    assert reason in result.out


@pytest.mark.parametrize("reference", ["@EarlyStopping", "@EarlyStopping()"])
def test_a_callback_is_bound_called_or_not(run, reference):
    plateau = ["EarlyStopping.highest='size'", "EarlyStopping.patience=1"]
    result = run("train.trainer_class=@Shrinking", f"Shrinking.callbacks=[{reference}]", *plateau)
    assert (result.err, record_of("run")["step"]) == ("", 4)


def test_the_overrides_are_called_in_each_run_of_a_group(run):
    result = run(*PPO, "train_rl.trainer_class=@NotingPpo", command="train-rl", flags=["--n_seeds=2"])
    assert result.err == ""
    called = sorted(path.stem for path in Path("run").glob("*/*.called"))
    assert called == sorted(["reset", "train_epoch", "evaluate", "save"] * 2)

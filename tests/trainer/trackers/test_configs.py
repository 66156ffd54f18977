"""Trackers in gin configs, their secrets and their extras."""

import os
import sys
from pathlib import Path

import gin
import pytest

from tests.cli.conftest import traxel  # noqa: F401
from tests.support.runs import files_of, record_of
from tests.trainer.trackers.reading import in_tensorboard, read_lines
from traxel import UsageError, trainer

TRAIN = ["train", "--output_dir=run", "--import=tests.support.subclasses", "--config=train.trainer_class=@Shrinking"]


@gin.configurable
class Careless(trainer.Tracker):
    """Quotes its password in an error, as clients do."""

    def __init__(self, address):
        super().__init__()
        self.address = address

    @property
    def destination(self):
        return self.address

    def open(self, run):
        raise ConnectionError(f"{self.address} refuses {self.address.split(':')[2].split('@')[0]}")

    def log(self, points):
        pass


@pytest.mark.slow
def test_a_finished_run_takes_a_tracker_another_or_none_and_records_no_change(traxel):  # noqa: F811
    def start(*bindings):
        result = traxel(*TRAIN, *(f"--config={each}" for each in bindings))
        assert result.status == 0, result.err

    start("train.steps=2")
    start("train.trackers=[@own/JSONLines()]", "own/JSONLines.folder=%PLACE", "PLACE='first'", "train.steps=4")
    start("train.steps=6")
    start("PLACE='second'")
    start("train.trackers=[]")
    start("train.trackers=[]", "train.steps=8")
    first, second = (read_lines(next(Path(name).iterdir())) for name in ("first", "second"))
    assert first.curves == second.curves
    assert first.curves["eval/size"] == in_tensorboard("run")["eval/size"][:3]
    assert [change["name"] for change in record_of("run")["changes"]] == ["train.steps"] * 3


def test_train_rl_takes_trackers(traxel):  # noqa: F811
    bindings = ["env_name='CartPole-v1'", "n_epochs=1", "trackers=[@JSONLines()]"]
    small = ["n_envs=1", "n_interactions_per_epoch=6", "n_eval_episodes=0"]
    flags = [f"--config=train_rl.{each}" for each in bindings] + [f"--config=PPO.{each}" for each in small]
    assert traxel("train-rl", "--output_dir=run", *flags).status == 0
    assert read_lines("run").curves == in_tensorboard("run")


def test_a_macro_that_training_uses_too_is_still_a_change(traxel):  # noqa: F811
    bindings = ["train.steps=2", "train.trackers=[@JSONLines()]", "JSONLines.timeout_seconds=%N", "Shrinking.factor=%N"]
    assert traxel(*TRAIN, *(f"--config={each}" for each in bindings), "--config=N=30").status == 0
    assert "N changed from 30 to 40" in traxel(*TRAIN, "--config=N=40").err


def test_a_password_in_an_address_is_neither_written_nor_shown(traxel):  # noqa: F811
    bindings = ["train.steps=2", "train.trackers=[@Careless(), @JSONLines()]"]
    bindings.append("Careless.address='http://ann:hunter2@127.0.0.1:1'")
    result = traxel(*TRAIN, *(f"--config={each}" for each in bindings))
    said = " ".join((result.out + result.err).split())
    assert (result.status, "refuses <hidden>" in said, "hunter2" in said) == (0, True, False)
    assert [name for name in read_lines("run").settings if "Careless" in name or "trackers" in name] == []
    assert [name for name, data in files_of("run").items() if b"hunter2" in data] == []


@pytest.mark.parametrize(
    ("make", "library", "switch", "off"),
    [
        (trainer.MLflow, "mlflow", "MLFLOW_DISABLE_TELEMETRY", "true"),
        (trainer.WandB, "wandb", "WANDB_ERROR_REPORTING", "false"),
    ],
)
def test_telemetry_is_off_before_the_import_and_a_missing_extra_is_named(monkeypatch, make, library, switch, off):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delenv(switch)
    with pytest.raises(UsageError, match=rf"pip install '\.\[{library}\]'"):
        make()
    assert os.environ[switch] == off

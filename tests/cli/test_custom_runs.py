"""Runs of a direct subclass of `Trainer`, which hold weights and no network."""

import csv
import json
from pathlib import Path

import pytest

from tests.support.runs import small_ppo
from tests.trainer.test_subclassing import Halving
from traxel import UsageError, inspect_run, load_history, load_model, load_policy, load_world_model, train_group

REFUSAL = "Make the Halving again on that folder and read its `state.weights`"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("halving")
    with Halving(folder) as trainer:
        trainer.run(3)
    return folder


def test_it_is_inspected(traxel, run):
    found = inspect_run(run)
    assert (found["kind"], found["trainer"], found["step"], found["n_weights"]) == ("custom", "Halving", 3, 1)
    assert "holds the weights of a trainer of your own" in traxel("inspect", run).out
    assert load_history(run).get("eval", "distance") == [(3, 7)]


def test_all_its_curves_but_the_timings_are_plotted(traxel, run):
    assert traxel("plot", run, "--to=curves.csv").status == 0
    rows = csv.DictReader(Path("curves.csv").read_text().splitlines())
    mean = (32 + 16 + 8) / 3
    assert {(row["mode"], row["tag"]): float(row["value"]) for row in rows} == pytest.approx(
        {("eval", "distance"): 7, ("train", "w"): mean, ("train", "summed"): mean, ("train", "training/w"): 8}
    )


def test_a_group_of_them_is_inspected_and_plotted(traxel, tmp_path):
    train_group(Halving, tmp_path / "group", 3, n_seeds=2, random_seed=0)
    assert "seed_1" in traxel("inspect", "group").out
    assert traxel("plot", "group", "--to=curves.csv").status == 0
    assert "group/seed_1,eval,distance,3,7.0,group,1" in Path("curves.csv").read_text()
    assert REFUSAL in traxel("evaluate", "group").err


def test_its_weights_are_exported(traxel, run):
    safetensors = pytest.importorskip("safetensors")
    assert traxel("export", run, "--format=safetensors").status == 0
    with safetensors.safe_open(f"{run.name}_3.safetensors", "numpy") as file:
        assert (file.keys(), file.get_tensor("w")) == (["w"], 8)
        assert json.loads(file.metadata()["settings"])["trainer"] == "Halving"


def test_its_weights_start_another_run_and_are_read_as_the_refusals_say(run):
    with Halving(init_checkpoint=run) as started, Halving(run) as again:
        assert (started.step, started.state.weights["w"], again.state.weights["w"]) == (0, 8, 8)


@pytest.mark.parametrize(
    "use",
    [load_model, load_policy, load_world_model, lambda run: small_ppo(init_policy_from_world_model_output_dir=run)],
)
def test_what_needs_a_network_refuses_it(run, use):
    with pytest.raises(UsageError, match=REFUSAL):
        use(run)


@pytest.mark.parametrize(
    "command",
    [
        *(["evaluate"], ["record", "--to=played"], ["sample"], ["export", "--to=a.onnx"], ["export", "--to=a.mlir"]),
        ["export", "--format=safetensors", "--model=tests.support.networks:OwnBody"],
    ],
    ids=" ".join,
)
def test_so_do_the_commands(traxel, run, tmp_path, command):
    result = traxel(command[0], run, *command[1:])
    assert (result.status, REFUSAL in result.err, list(tmp_path.iterdir())) == (2, True, [])

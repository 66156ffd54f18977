"""Small runs of every trainer, and the names in what they show and leave behind."""

import contextlib
import csv
import io
import json

import jax

import traxel
from tests.support import events, glossary
from tests.support.resumable import serialized_model, small_cloning
from tests.support.runs import REPOSITORY, blobs, small_awr, small_dqn, small_loop, small_ppo
from tests.support.worlds import small_simple
from traxel.cli.main import main
from traxel.models import MLP
from traxel.supervised import EvalTask, Loop, TrainTask, cross_entropy
from traxel.trainer import reduce_on_plateau

DATASET = REPOSITORY / "tests" / "trainer" / "formats" / "1" / "dataset"
EVALUATING = {"n_eval_episodes": 1, "max_timestep_eval": 5}


def two_tasks(folder):
    task, eval_task = TrainTask(blobs(), batch_size=8), EvalTask(blobs(30), {"loss": cross_entropy})
    return Loop(MLP((3,)), [task, task], eval_task, folder, random_seed=0)


RUNS = {
    "Loop": lambda folder: small_loop(folder, train_sample_size=8, task={"learning_rate": reduce_on_plateau(0.01)}),
    "Loop with tasks": two_tasks,
    "world model": serialized_model,
    "PPO": lambda folder: small_ppo(
        "CartPole-v1", folder, env_backend="gymnasium", async_mode=True, eval_video_steps=2, **EVALUATING
    ),
    "DQN": lambda folder: small_dqn("CartPole-v1", folder, cql_weight=0.1),
    "AWR": lambda folder: small_awr("CartPole-v1", folder),
    "BehaviorCloning": lambda folder: small_cloning(None, folder, dataset=DATASET, n_eval_episodes=0),
    "SimPLe": lambda folder: small_simple("CartPole-v1", folder, n_world_model_updates=3),
}


def tags_of(name, folder):
    """Returns `<folder>/<tag>` for each summary of any kind. The run is long enough for an episode to end.

    Every scalar among them must be declared.
    """
    with RUNS[name](folder) as trainer:
        trainer.run(64)
    glossary.assert_all_declared(trainer)
    tags = set()
    for subfolder in {path.parent for path in folder.rglob("events.out.*")}:
        listed = events.read(subfolder).Tags()
        kinds = ("scalars", "images", "histograms", "tensors")
        tags |= {f"{subfolder.relative_to(folder)}/{tag}" for kind in kinds for tag in listed[kind]}
    return tags


def printed_json(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(printed.getvalue())


def results_of(folder):
    """Returns the names in each thing that a program gets from a run."""
    run = folder / "run"
    with small_ppo("CartPole-v1", run, len_history_for_policy=2) as trainer, small_loop(folder / "loop") as loop:
        trainer.run(16)
        loop.run(5)
    policy, model = traxel.load_policy(run), traxel.load_model(folder / "loop")
    traxel.plot_runs([folder / "loop"], folder / "curves.csv")
    names = {
        "evaluate --json": printed_json("evaluate", run, "--n_episodes=1", "--max_timestep=3"),
        "inspect --json": printed_json("inspect", run),
        "plot's CSV": next(csv.reader((folder / "curves.csv").read_text().splitlines())),
        "a policy's weights": {name.partition("/")[0] for name in policy.weights},
    }
    for kind, trained in {"policy": policy, "model": model}.items():
        trained.export(path := folder / f"{kind}.stablehlo")
        exported = jax.export.deserialize(bytearray(path.read_bytes()))
        outputs = jax.tree.unflatten(exported.out_tree, exported.out_avals)
        names[f"an exported {kind}'s outputs"] = outputs
    objects = {"an RL trainer": trainer, "a Loop": loop, "a policy": policy, "a model": model}
    return names | {kind: dir(each) for kind, each in objects.items()}

"""Writes the table of tags in docs/reference/tags.md from the declarations: `python -m tests.support.glossary`."""

import re

from tests.support import events
from tests.support.runs import REPOSITORY
from traxel.rl.algorithms.awr import learning as awr
from traxel.rl.algorithms.cloning import learning as cloning
from traxel.rl.algorithms.dqn import learning as dqn
from traxel.rl.algorithms.iql import learning as iql
from traxel.rl.algorithms.ppo import learning as ppo
from traxel.rl.algorithms.sac import learning as sac
from traxel.rl.algorithms.td3 import learning as td3
from traxel.rl.phases import imagination
from traxel.rl.tracking import metrics as rl
from traxel.supervised import task_runner
from traxel.supervised.decoding.evaluation import SHOWN
from traxel.supervised.evaluation import EVALUATION_SECONDS, evaluation_metric
from traxel.trainer import Metric
from traxel.trainer.callbacks.layer_histograms import layer_metrics
from traxel.trainer.tracking import stock_metrics as stock
from traxel.trainer.tracking.overview import BAND_PREFIX
from traxel.world_model.algorithms import learning, phases
from traxel.world_model.algorithms.mbpo import simulation as mbpo
from traxel.world_model.algorithms.simple import simulation as simple
from traxel.world_model.error_table import disagreement, no_change_error, pictures, prediction_error

PAGE = REPOSITORY / "docs" / "reference" / "tags.md"
HEADER = "| Folder | Tag | Meaning |\n|---|---|---|\n"
OF_INFO = [
    rl.info_metric(*of_key, mode) for of_key in [("<key>", "sum"), ("is_success", "last")] for mode in ("rl", "eval")
]
SECTIONS = [
    ("Every trainer", "", [*stock.OF_TIMING, stock.control_factor("<setting>")]),
    ("Layers", "With `histograms_every_n`.", layer_metrics("<name>")),
    ("Text", "", stock.OF_A_START),
    (
        "Supervised",
        "With several tasks, each has its own `train`, `eval` and `train_sample`.",
        [
            *task_runner.METRICS,
            *(evaluation_metric(folder, name) for folder in ("eval", "train_sample") for name in ("loss", "<name>")),
            SHOWN,
            EVALUATION_SECONDS,
        ],
    ),
    ("RL", "", [*rl.OF_COLLECTING, *rl.scores_at("<t>"), rl.video_at("<t>"), *OF_INFO, rl.EVALUATION_SECONDS]),
    ("PPO", "Losses and their parts are means over the epoch's minibatches.", ppo.METRICS),
    ("DQN", "Losses and Q values are means over the epoch's updates.", dqn.METRICS),
    ("SAC", "Losses, values and entropies are means over the epoch's updates.", sac.METRICS),
    ("TD3", "Losses and values are means over the epoch's updates.", td3.METRICS),
    ("IQL", "Losses and values are means over the epoch's updates. The losses are for scaled rewards.", iql.METRICS),
    ("AWR", "", awr.METRICS),
    ("Behaviour cloning", "", cloning.METRICS),
    (
        "World models",
        "Each array of a Dict or Tuple observation has both errors too, with `/<path>` after the tag.",
        [*(metric("<C>", "<H>") for metric in (prediction_error, no_change_error, disagreement)), pictures("<C>")],
    ),
    (
        "Start in imagination",
        "These go by the imagined step.",
        [imagination.imagined(Metric("<tag>")), *imagination.OF_ENSEMBLES.values()],
    ),
    ("SimPLe and MBPO", "These go by their phases' own counters.", [phases.LOSS, *learning.OF_SIMULATION]),
    (
        "SimPLe",
        "It has PPO's tags too, over all simulated epochs.",
        [*phases.ModelMetrics.in_folder(simple.FOLDER), *simple.METRICS],
    ),
    ("MBPO", "It has SAC's tags too.", [*phases.ModelMetrics.in_folder(mbpo.FOLDER), mbpo.HORIZON]),
]


def rows():
    for title, note, metrics in SECTIONS:
        yield f"| **{title}** | | {note} |".replace("|  |", "| |")
        for metric in metrics:
            meaning = re.sub(r"<\w+>|\b[a-z]+(?:_[a-z]+)+\b", r"`\g<0>`", metric.description)
            yield f"| `{metric.mode}` | `{metric.tag}`{' †' * metric.must_be_finite} | {meaning} |"


def page():
    table = HEADER + "".join(f"{row}\n" for row in rows())
    return re.sub(rf"{re.escape(HEADER)}(\|.*\n)*", lambda _: table, PAGE.read_text(), count=1)


def is_listed(mode, tag):
    """Takes the folder of any task."""
    return any(
        metric.mode == mode.rpartition("/")[2] and re.fullmatch(re.sub(r"<\w+>", ".+", metric.tag), tag)
        for _, _, metrics in SECTIONS
        for metric in metrics
    )


def assert_all_declared(trainer):
    """Takes a stock trainer that has run and is closed. Each tag in its event files must have a description."""
    run = trainer.output_dir
    folders = {path.parent for path in run.rglob("events.out.*")}
    described = {(folder, tag): text for folder in folders for tag, text in events.descriptions(folder).items()}
    assert [tag for (_, tag), text in described.items() if not text] == []
    logged = {(str(folder.relative_to(run)), tag) for folder in folders - {run} for tag in events.scalars(folder)}
    logged = {curve for curve in logged if not curve[1].startswith(BAND_PREFIX)}
    declared = {metric.curve: metric.description for metric in trainer.list_metrics() if metric.description}
    assert len(logged) >= 5
    assert {curve: described[run / curve[0], curve[1]] for curve in logged}.items() <= declared.items()
    assert [curve for curve in declared if not is_listed(*curve)] == []


if __name__ == "__main__":
    PAGE.write_text(page())

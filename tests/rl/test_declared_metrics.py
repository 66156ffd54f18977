"""A declaration says where a metric goes, how its rounds are reduced, and whether it may stop the run."""

import jax.numpy as jnp
import pytest

from tests.support.runs import record_of, small_dqn, small_loop
from traxel import extend, models, rl
from traxel.errors import RunError, UsageError
from traxel.extend import Metric
from traxel.rl.algorithms.dqn import learning as dqn
from traxel.rl.tracking import reports
from traxel.trainer import Learner, TrainingStepCallback
from traxel.trainer.tracking.metrics import DeclaredMetrics

COUNTS = ["declared", "total", "training/declared", "other", "training/other", "opt/other", "train/n_optimizer_steps"]


class Counting(rl.PolicyBasedTrainer):
    """Learns nothing. An epoch's three rounds begin at steps 0, 4 and 8, which they report as each of `COUNTS`."""

    declared_metrics = (Metric("total", mode="sums", reduction="sum"),)

    @extend.flat_settings
    def __init__(self, metrics=(), not_finite="nothing", *, shared: extend.RLSettings):
        self.of_solution, self.not_finite = metrics, not_finite
        super().__init__("CartPole-v1", None, None, shared)

    def solve(self, problem):
        network = extend.PolicyAndValue(problem.observation_space, problem.action_space, problem.body)

        def learn(learner, rollout, key, clock):
            return learner, dict.fromkeys(COUNTS, clock.step) | {self.not_finite: jnp.float32(jnp.inf)}

        algorithm = extend.Algorithm(lambda key: Learner(*network.init(key), ()), network.actor(), learn)
        return extend.Solution(algorithm, network, extend.Pace(4, n_rounds=3), {}, metrics=self.of_solution)


def counting(*arguments):
    return Counting(*arguments, model=models.MLP((2,)), n_envs=1, n_eval_episodes=0, random_seed=0)


def test_declarations_decide_and_other_tags_follow_the_manual():
    declared = [
        Metric("declared", mode="own", reduction="last"),
        Metric("training/declared"),
        Metric("total", reduction="last"),  # The class's own comes later, and counts.
        Metric("packet_loss"),
    ]
    with counting(declared, "packet_loss") as trainer:
        trainer.run(12)
    history = trainer.history
    assert [m.curve for m in trainer.list_metrics() if m.tag == "total"] == [("sums", "total")]
    points = {
        (mode, tag): history.get(mode, tag)
        for mode in set(history.modes) - {"rl"}
        for tag in history.metrics_for_mode(mode)
    }
    assert points == {
        ("own", "declared"): [(12, 8)],
        ("sums", "total"): [(12, 12)],
        ("train", "training/declared"): [(12, 4)],
        ("train", "packet_loss"): [(12, float("inf"))],
        ("train", "other"): [(12, 4)],
        ("train", "training/other"): [(12, 8)],
        ("train", "opt/other"): [(12, 4)],
        ("train", "train/n_optimizer_steps"): [(12, 4)],
    }


@pytest.mark.parametrize(("declared", "tag"), [([Metric("score", must_be_finite=True)], "score"), ([], "packet_loss")])
def test_what_must_be_finite_ends_the_run(declared, tag):
    with counting(declared, tag) as trainer, pytest.raises(RunError, match=f"step 12: the metric {tag} is not finite"):
        trainer.run(24)


def test_a_solution_is_refused_tags_in_place_of_declarations():
    with pytest.raises(UsageError, match=r"The metrics of a Solution must be a list of traxel\.trainer\.Metric"):
        counting(["score"])


def declaring(*metrics):
    callback = TrainingStepCallback()
    callback.declared_metrics = metrics
    return [callback]


@pytest.mark.parametrize(
    ("make", "tag", "n_steps"), [(small_dqn, "train/td_loss", 96), (small_loop, "training/gradients_l2", 20)]
)
def test_a_stock_training_metric_can_choose_the_best_checkpoint(tmp_path, make, tag, n_steps):
    metric = Metric(tag, reduction="last" if make is small_loop else "mean")
    with make(output_dir=tmp_path, callbacks=declaring(metric), checkpoint_highest=f"train/{tag}") as trainer:
        trainer.run(n_steps)
    step, value = max(trainer.history.get("train", tag), key=lambda point: point[1])
    assert step < n_steps
    assert (record_of(tmp_path / "checkpoints/highest")["step"], trainer.best_checkpoints["highest"]["value"]) == (
        step,
        value,
    )
    assert next(each for each in trainer.list_metrics() if each.curve == metric.curve).description


@pytest.mark.parametrize(
    "metric",
    [Metric("training/weights_l2"), Metric("metrics/loss", mode="eval"), Metric("timing/epoch", "", "timing", "sum")],
)
def test_a_declaration_that_would_be_ignored_is_refused(metric):
    with pytest.raises(UsageError, match=f"works out '{metric.tag}' itself"):
        small_loop(callbacks=declaring(metric))


def test_rounds_that_made_no_update_count_for_no_mean():
    rounds = [{"train/td_loss": loss, "train/n_optimizer_steps": n} for loss, n in [(0.0, 0), (3.0, 2), (5.0, 2)]]
    parts = [reports.of_replay_learning(metrics) for metrics in rounds]
    first, all_three = (reports.scalars(reports.join(parts[:n]), DeclaredMetrics(dqn.METRICS)) for n in (1, 3))
    assert first == {"train": {"train/n_optimizer_steps": 0}}
    assert all_three == {"train": {"train/n_optimizer_steps": 4, "train/td_loss": 4}}

import numpy as np
import optax
import pytest

from tests.support.networks import SCALE
from tests.support.runs import small_ppo
from traxel import UsageError
from traxel.settings.describe import describe
from traxel.supervised import EvalTask, Loop, TrainTask, l2_loss
from traxel.trainer import Controlled, cosine_decay, multifactor, reduce_on_plateau, warmup, warmup_and_rsqrt_decay

SIZES = {"constant": 2, "warmup_steps": 4, "steps_per_decay": 10, "steps_per_cycle": 8, "second_constant_step": 5}


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (multifactor(**SIZES), {0: 0.25, 1: 0.25, 4: 1, 16: 0.5}),
        (multifactor("rsqrt_normalized_decay", **SIZES), {2: 1, 16: 0.5}),
        (multifactor("decay_every*constant", minimum=0.3, **SIZES), {9: 2, 10: 1, 20: 0.5, 30: 0.3}),
        (multifactor("cosine_decay", **SIZES), {4: 1, 8: 0.5, 10: (1 - 0.5**0.5) / 2, 12: 1}),
        (multifactor("two_constants", **SIZES), {4: 2, 5: 0.01}),
        (warmup(3, 8), {1: 2, 4: 8, 99: 8}),
        (warmup_and_rsqrt_decay(3, 8), {2: 4, 4: 8, 16: 4}),
    ],
)
def test_trax_schedules(schedule, values):
    assert [schedule(np.float32(step)) for step in values] == pytest.approx(list(values.values()))


def test_an_unknown_factor_is_refused_at_once():
    with pytest.raises(UsageError, match="Did you mean 'linear_warmup'"):
        multifactor("constant * linear_warm_up")


def test_a_plateau_lowers_the_rate_over_a_resume_and_compiles_nothing(tmp_path, compilations):
    def make():
        # The gradient is always -1, so w adds up the rates, and the evaluation's loss only grows.
        rate = reduce_on_plateau(1.0, patience=2, min_factor=0.3)
        task = TrainTask(([1.0], [0.0]), lambda outputs, targets: -outputs, optax.sgd, rate)
        return Loop(SCALE, task, EvalTask(([1.0], [0.0]), {"loss": l2_loss}), tmp_path, eval_frequency=1)

    with make() as loop:
        loop.run(1)
        compilations.clear()
        loop.run(3)
        assert not compilations
    with make() as loop:
        loop.run(2)
    assert [factor for _, factor in loop.history.get("train", "control/learning_rate")] == [1, 1, 0.5, 0.5, 0.3, 0.3]
    assert loop.weights["w"] == pytest.approx(1 + 3 + 2 * 0.5 + 0.3)


def test_history_controls_an_rl_setting():
    weight = Controlled(0.5, lambda history: 1 + len(history.get("eval", "eval/length_mean/temperature_0.0")))
    with small_ppo(entropy_weight=weight, n_eval_episodes=1, eval_every_n=1, max_timestep_eval=5) as ppo:
        ppo.run(48)
    assert ppo.history.get("train", "training/entropy_weight") == [(16, 0.5), (32, 1), (48, 1.5)]
    with pytest.raises(UsageError, match="follows evaluations, and this run has none"):
        small_ppo(learning_rate=reduce_on_plateau(0.1))


def test_cosine_decay_takes_a_warm_up():
    schedule = cosine_decay(2.0, decay_steps=12, final_value=1.0, warmup_steps=4)
    assert [float(schedule(step)) for step in (0, 1, 3, 4, 8, 12, 99)] == pytest.approx([0.5, 1, 2, 2, 1.5, 1, 1])
    with pytest.raises(UsageError, match="must be below decay_steps"):
        cosine_decay(2.0, decay_steps=4, warmup_steps=4)


def test_a_run_records_a_warm_up_only_if_there_is_one():
    assert describe(cosine_decay(2.0, 12)) == "cosine_decay(decay_steps=12, final_value=0.0, initial_value=2.0)"
    assert "warmup_steps=4" in describe(cosine_decay(2.0, 12, warmup_steps=4))

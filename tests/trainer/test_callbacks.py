"""One protocol serves every trainer. tests/supervised has the details that only a `Loop` shows."""

import functools
import gzip

import pytest

from tests.support.curricula import Levels
from tests.support.runs import record_of, small_dqn, small_loop, small_ppo
from traxel import UsageError, train_group
from traxel.trainer import EarlyStopping, Metric, Profile, TrainingStepCallback

RETURN = "eval/raw_reward_mean/temperature_0.0"
EVALUATING = {"n_eval_episodes": 2, "eval_every_n": 1, "max_timestep_eval": 5}  # So every episode earns 5.


class Diary(TrainingStepCallback):
    lines = ()

    def on_run_begin(self, final_step):
        self.lines += (f"run to {final_step}",)

    def on_step_begin(self, step):
        self.lines += (f"begin {step}",)

    def on_step_end(self, step):
        self.lines += (f"end {step}",)

    def on_evaluation(self, step, metrics):
        self.lines += (f"evaluated {step}: {metrics[RETURN]}",)

    def get_state(self):
        return tuple(line for line in self.lines if not line.startswith("run"))

    def set_state(self, state):
        self.lines = state


@pytest.mark.parametrize("make", [small_ppo, small_dqn])
def test_rl_calls_the_hooks_round_each_epoch_and_saves_their_state(make, tmp_path):
    diary = Diary()
    with make(output_dir=tmp_path, callbacks=[diary], **EVALUATING) as trainer:
        trainer.run(10)
        assert diary.lines == ("run to 16", "begin 0", "end 16", "evaluated 16: 5.0")
        diary.lines = ()
        trainer.reset()
        trainer.run(16)
    assert diary.lines[2:] == ("evaluated 16: 5.0", "run to 32", "begin 16", "end 32", "evaluated 32: 5.0")


def test_stop_at_return_ends_the_run_until_it_is_raised(tmp_path, messages):
    def run(target):
        with small_ppo(output_dir=tmp_path, stop_at_return=target, **EVALUATING) as ppo:
            ppo.run_until(64)
        return ppo.step

    assert [run(5), run(5)] == [16, 16]
    assert "return, 5, has reached 5. Change a setting" in messages.text
    assert (record_of(tmp_path / "snapshots/16")["step"], run(5.5)) == (16, 64)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop_at_return": 5}, "stop_at_return follows evaluations"),
        ({**EVALUATING, "stop_at_return": 5, "eval_every_n": None}, "stop_at_return would be ignored"),
        ({"callbacks": EarlyStopping}, "EarlyStopping follows evaluations"),
    ],
)
def test_stopping_needs_evaluations(settings, message):
    with pytest.raises(UsageError, match=message):
        small_ppo(**settings)


def test_each_run_of_a_group_stops_early_by_its_own_callback(tmp_path, messages):
    make = functools.partial(small_ppo, callbacks=[EarlyStopping(patience=2)], **EVALUATING)
    (folders,) = train_group(make, tmp_path, 160, n_seeds=2, random_seed=0).values()
    assert "2 runs in one program" in messages.text
    reason = f"{RETURN} has not improved in 2 evaluations."
    assert [(record_of(run)["step"], record_of(run)["stop_reason"]) for run in folders] == [(48, reason)] * 2


def test_one_callback_cannot_serve_two_trainers():
    shared = TrainingStepCallback()
    with small_loop(callbacks=shared) as first, small_loop(callbacks=shared) as second:
        second.run(1)
        with pytest.raises(UsageError, match="has been given to another trainer"):
            first.run(1)


def scoring(hook, mode="mine"):
    def log(self, step, *metrics):
        self.loop.log_summary({"closeness": -abs(step - 32)}, mode, stdout=False)

    return type("Scorer", (TrainingStepCallback,), {hook: log, "declared_metrics": [Metric("closeness", mode="mine")]})


@pytest.mark.parametrize("hook", ["on_step_end", "on_evaluation"])
def test_a_callbacks_metric_chooses_the_best_checkpoint(hook, tmp_path):
    settings = {"callbacks": scoring(hook), "checkpoint_highest": "closeness", **EVALUATING}
    with small_ppo(output_dir=tmp_path, **settings) as ppo:
        ppo.run(64)
    assert ppo.best_checkpoints == {"highest": {"metric": "mine/closeness", "value": 0, "step": 32}}
    assert record_of(tmp_path / "checkpoints/highest")["step"] == 32


@pytest.mark.parametrize(
    ("callback", "message"),
    [(scoring("on_step_begin"), "Log it in on_step_end"), (scoring("on_step_end", "train"), "it is logged in 'train'")],
)
def test_a_metric_that_could_not_choose_the_right_checkpoint_is_refused(callback, message):
    with (
        pytest.raises(UsageError, match=message),
        small_loop(callbacks=callback, checkpoint_highest="closeness") as loop,
    ):
        loop.run(1)


def test_a_best_metric_that_nothing_logs_is_reported(messages):
    with small_loop(callbacks=scoring("unused"), checkpoint_highest="closeness") as loop:
        loop.run(1)
    assert "checkpoint_highest has had no effect: nothing has logged mine/closeness" in messages.text


def test_the_profile_of_an_rl_run_holds_an_epoch(tmp_path):
    with small_ppo(output_dir=tmp_path, callbacks=Profile) as ppo:
        ppo.run(48)
    (trace,) = tmp_path.glob("profile/**/perfetto_trace.json.gz")
    assert b"PjitFunction" in gzip.decompress(trace.read_bytes())


def test_closing_saves_a_call_that_came_after_the_last_step(tmp_path):
    with small_ppo(Levels, tmp_path) as ppo:
        ppo.run(16)
        ppo.call_envs("harder", by=2)
    with small_ppo(Levels, tmp_path) as ppo:
        assert ppo.call_envs("level") == [3, 3]

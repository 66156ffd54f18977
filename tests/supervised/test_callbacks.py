import gzip

import numpy as np
import optax
import pytest

from tests.support import events
from tests.support.networks import SCALE
from tests.support.runs import record_of, small_loop
from traxel import UsageError
from traxel.supervised import EarlyStopping, EvalTask, Loop, Profile, TrainingStepCallback, TrainTask, l2_loss


class Adder(TrainingStepCallback):
    def __init__(self, loop):
        super().__init__(loop)
        self.writer, self.total = loop.writer("mine"), np.zeros(())

    def call_at(self, step):
        return step % 2 == 0

    def on_step_begin(self, step):
        self.loop.log_summary({"begun": step}, "mine", stdout=False)

    def on_step_end(self, step):
        self.total += step
        self.writer.scalar("total", self.total, step)

    def get_state(self):
        return {"total": self.total}

    def set_state(self, state):
        self.total = state["total"]


def doing(hook, action):
    return type("Doer", (TrainingStepCallback,), {hook: lambda self, *arguments: action(self.loop, *arguments)})


def test_state_and_writer_follow_a_resume_and_a_reset(tmp_path):
    with small_loop(tmp_path / "a", callbacks=Adder) as loop:
        loop.run(5)
    with small_loop(tmp_path / "a", callbacks=[TrainingStepCallback(), Adder]) as loop:
        loop.run(1)
        loop.reset(tmp_path / "b")
        loop.run(6)
    expected = {"total": [(2, 2), (4, 6), (6, 12)], "begun": [(2, 2), (4, 4), (6, 6)]}
    assert events.scalars(tmp_path / "a" / "mine") == events.scalars(tmp_path / "b" / "mine") == expected
    assert len(list((tmp_path / "b" / "mine").iterdir())) == 1


def test_the_hooks_come_before_and_after_the_update():
    seen = []
    look = [
        doing(hook, lambda loop, step: seen.append((step, float(loop.weights["w"]))))
        for hook in ("on_step_begin", "on_step_end")
    ]
    with Loop(SCALE, TrainTask(([1.0], [0.0]), l2_loss, optax.sgd, 0.25), callbacks=look) as loop:
        loop.run(2)
    assert seen == [(1, 1), (1, 0.5), (2, 0.5), (2, 0.25)]


def test_a_callback_can_save_and_stop(tmp_path):
    saver = doing("on_step_begin", lambda loop, step: step == 2 and loop.save())
    stopper = doing("on_step_end", lambda loop, step: step == 3 and loop.stop("Enough."))
    with small_loop(tmp_path, callbacks=[saver, stopper]) as loop:
        loop.run(10)
    assert (loop.step, loop.stop_reason, loop.history.latest("eval", "metrics/loss")[0]) == (3, "Enough.", 3)
    assert [record_of(tmp_path / "checkpoints" / step)["step"] for step in "23"] == [2, 3]


def test_early_stopping_holds_until_what_bears_on_training_changes(tmp_path, messages):
    def run(patience, steps, target=0.0, **settings):
        # w halves at each step, so it is nearest to the evaluation's 1/8 at step 3.
        task, eval_task = (
            TrainTask(([1.0], [target]), l2_loss, optax.sgd, 0.25),
            EvalTask(([1.0], [0.125]), {"loss": l2_loss}),
        )
        stopping = EarlyStopping(patience=patience)
        with Loop(SCALE, task, eval_task, tmp_path, eval_frequency=1, callbacks=stopping, **settings) as loop:
            loop.run_until(steps)
        return loop.step

    assert [run(2, 4), run(2, 50), run(2, 60)] == [4, 5, 5]
    assert "metrics/loss has not improved in 2 evaluations. Change a setting" in messages.text
    assert [run(2, 60, save_every_seconds=99), run(2, 60, checkpoint_at=[50], n_checkpoints_to_keep=1)] == [5, 5]
    assert [run(4, 60), run(4, 60, target=-1.0, allow_new_data=True)] == [7, 8]


def test_log_summary_sorts_numbers_images_and_text(tmp_path, messages):
    with small_loop(tmp_path) as loop:
        loop.run(1)
        loop.log_summary({"size": np.ones(1), "picture": np.eye(3), "note": "*as is*"}, "extra", "my/")
    assert loop.history.get("extra", "my/size") == [(1, 1)]
    assert events.read(tmp_path / "extra").Images("my/picture")[0].width == 3
    assert "*as is*" in events.texts(tmp_path / "extra", "my/note")[0]
    assert "Step 1: extra my/size 1" in messages.text


def test_the_profile_holds_the_chosen_steps(tmp_path):
    with small_loop(tmp_path, callbacks=Profile(first_step=2, n_steps=50)) as loop:
        loop.run(1)
        assert not (tmp_path / "profile").exists()
        loop.run(2)
    (trace,) = tmp_path.glob("profile/**/perfetto_trace.json.gz")
    assert b"_update" in gzip.decompress(trace.read_bytes())


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (print, "must be a TrainingStepCallback"),
        (doing("get_state", lambda loop: {"seen": set()}), "state of Doer holds a set"),
        (EarlyStopping(highest="acuracy"), "Did you mean 'accuracy'"),
        (doing("on_step_end", lambda loop, step: loop.run(1)), "on_step_end cannot call run"),
        (doing("on_step_begin", lambda loop, step: loop.evaluate()), "Call it in on_step_end"),
    ],
)
def test_bad_callbacks(callback, message):
    with pytest.raises(UsageError, match=message), small_loop(callbacks=[callback]) as loop:
        loop.run(1)


def test_a_plateau_is_the_first_tasks_and_a_save_at_the_end_counts(tmp_path):
    data = ([1.0], [1.0])
    eval_tasks = [EvalTask(data, {"loss": l2_loss}, export_prefix=name) for name in ("valid", "test")]
    finisher = doing("on_run_end", lambda loop: (loop.update_weights_and_state({"w": 7}), loop.save()))
    with Loop(
        SCALE,
        TrainTask(data, l2_loss),
        eval_tasks,
        tmp_path,
        eval_frequency=1,
        callbacks=[EarlyStopping(patience=1), finisher],
    ) as loop:
        loop.run(9)
    assert (loop.stop_reason.split()[0], record_of(tmp_path)["weights"]["w"]) == ("valid/eval/metrics/loss", 7)


def test_a_save_that_is_asked_for_in_the_users_own_evaluation_is_made(tmp_path):
    with small_loop(tmp_path, callbacks=doing("on_evaluation", lambda loop, *_: loop.save())) as loop:
        loop.evaluate()
    assert record_of(tmp_path)["history"]["eval"]["metrics/loss"]["steps"].tolist() == [0]

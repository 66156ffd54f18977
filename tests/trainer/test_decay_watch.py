import jax.numpy as jnp
import optax
import pytest

from tests.support.runs import small_loop
from traxel import UsageError
from traxel.trainer import linear_decay, multifactor
from traxel.trainer.schedules.decay_watch import DecayWatch

BINDINGS = {"a/linear_decay.decay_steps": "8000", "b/linear_decay.decay_steps": "100000.0", "PPO.gamma": "0.9"}


@pytest.mark.parametrize(("step", "final_step"), [(0, 200_000), (99_840, 200_000), (100_000, 100_100)])
def test_a_budget_beyond_the_decay_is_refused_with_the_binding_for_that_decay(step, final_step):
    fix = f"zero by step 100,000, .* add --config=b/linear_decay.decay_steps={final_step}. Or"
    with pytest.raises(UsageError, match=fix):
        DecayWatch("The rate", linear_decay(1, 100_000)).check(step, final_step, BINDINGS)


def test_a_budget_that_was_accepted_can_be_finished(tmp_path):
    DecayWatch("The rate", optax.cosine_decay_schedule(1, 10**6)).check(999_950, 10**6, {})
    task = {"learning_rate": linear_decay(0.01, 100)}
    with small_loop(tmp_path / "whole", task=task, checkpoints_at=[101]) as loop:
        loop.run_until(104)
    with small_loop(tmp_path / "stopped", task=task, resume_from=tmp_path / "whole" / "checkpoints" / "101") as loop:
        loop.run_until(104)
        with pytest.raises(UsageError, match="would train nothing"):
            loop.run_until(105)


def test_only_a_schedule_that_has_come_down_for_good_is_spent():
    for schedule, final_step in [
        (linear_decay(1, 20_000), 20_480),
        (linear_decay(1, 10, final_value=1e-9), 1000),
        (optax.warmup_cosine_decay_schedule(0, 1, 10, 100), 1),
        (lambda step: jnp.where(step < 500, 0, 1.0), 100),
        (multifactor("cosine_decay", warmup_steps=0, steps_per_cycle=10), 100),
    ]:
        DecayWatch("The rate", schedule).check(0, final_step, {})
    with pytest.raises(UsageError, match=r"zero by step 100, .* raise its decay_steps so that it ends at 200"):
        DecayWatch("The rate", lambda step: 1 - step / 100).check(0, 200, {})

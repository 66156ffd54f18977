"""The keys of `info` come to the same numbers in every backend, in training and in evaluation."""

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

import traxel
from tests.rl.collectors.test_masks import NO_LEARNER, opened, started
from tests.rl.collectors.test_same_experience import ACTOR, CompiledTrack
from tests.support import glossary
from tests.support.runs import small_ppo
from tests.support.scripted_envs import Reporting, Track
from traxel import UsageError
from traxel.rl.collectors.factory import make_evaluator
from traxel.rl.envs.reading import Reading
from traxel.rl.envs.registry import EnvSettings
from traxel.rl.tracking import tallies
from traxel.rl.tracking.info_curves import InfoCurves
from traxel.trainer import EarlyStopping
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import to_named
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.tracking.history import History

KEYS = {"half": "sum", "position": "mean", "arrival": "last"}
# The three episodes have the positions 1 2 3 4, then 5, then 2 3 5. The first is cut, and the others arrive.
OF_EPISODES = {"half": [5, 0.5, 3], "position": [2.5, 5, 10 / 3], "arrival": [np.nan, 1, 3], "is_success": [0, 1, 1]}


class CompiledReporting(CompiledTrack):
    def step(self, state, action, key):
        result = super().step(state, action, key)
        position, time = result.state
        info = {"position": position, "half": time / 2, "arrival": jnp.where(result.terminated, time, jnp.nan)}
        return result._replace(info=info | {"is_success": result.terminated, "state": result.state})


def vector(mode, wrapper):
    return lambda: wrapper(SyncVectorEnv([Reporting] * 3, autoreset_mode=mode))


BACKENDS = {
    "list": (Reporting, {}),
    "workers": (Reporting, {"n_workers": 1, "work_beside_workers": True}),
    "compiled": (CompiledReporting, {}),
    "async": (lambda: AsyncVectorEnv([Reporting] * 3, context="spawn", autoreset_mode=AutoresetMode.SAME_STEP), {}),
    **{
        f"{name}-{mode.name}": (vector(mode, wrapper), {})
        for name, wrapper in [("sync", lambda env: env), ("wrapped", VectorWrapper), ("info-list", DictInfoToList)]
        for mode in AutoresetMode
    },
}


def reporting(make, log_info=KEYS, **settings):
    return opened(make, action_masks=False, log_info=log_info, **settings)


def means(log_info, totals, n_episodes):
    found = tallies.means(Reading.of(False, log_info), totals, float(n_episodes))
    return {key: mean for key, (mean, _) in found.items()}


def collect(collector, log_info=KEYS):
    rollout, totals = collector.collect(NO_LEARNER, 0, 0, Clock(np.float32(0)))
    return rollout, means(log_info, totals.info, totals.n_episodes)


def evaluate(env, log_info=KEYS, step_cap=None):
    played = make_evaluator(env, ACTOR, Devices(1), 3, step_cap, False).play(NO_LEARNER, 0, 0.0)
    return means(log_info, tallies.totals(Reading.of(False, log_info), played.tallies), 3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_gives_the_scripted_numbers(backend):
    make, settings = BACKENDS[backend]
    with reporting(make, **settings) as env:
        rollout, trained = collect(started(env, n_steps=4))
        evaluated = evaluate(env)
    np.testing.assert_array_equal(rollout.extras["half"].T, [[0.5, 1, 1.5, 2], [0.5] * 4, [0.5, 1, 1.5, 0.5]])
    np.testing.assert_array_equal(rollout.extras["arrival"][:, 2], [np.nan, np.nan, 3, np.nan])
    assert evaluated == pytest.approx({key: np.nanmean(numbers) for key, numbers in OF_EPISODES.items()})
    # Where a reset takes a step, seven steps are played, and one more episode ends.
    counts = [1, 4, 2 if getattr(env, "has_reset_steps", False) else 1]
    assert trained == pytest.approx({key: np.nanmean(np.repeat(x, counts)) for key, x in OF_EPISODES.items()})


@pytest.mark.parametrize("make", [Reporting, CompiledReporting])
def test_the_other_reductions_and_episodes_that_are_cut(make):
    log_info = {"position": "max", "half": "min", "arrival": "sum"}
    with reporting(make, log_info) as env:
        expected = {"position": (2 + 5 + 3) / 3, "half": 0.5, "arrival": 1 / 3, "is_success": 1 / 3}
        assert evaluate(env, log_info, step_cap=2) == pytest.approx(expected)


@pytest.mark.parametrize("make", [Reporting, CompiledReporting])
def test_a_resume_goes_on_counting_and_leaves_out_episodes_that_a_new_key_has_missed(make):
    with reporting(make, ["half"]) as env:
        collector = started(env, n_steps=2)
        collect(collector, ["half"])
        saved = to_named(collector.state())
    with reporting(make, ["position", "half"]) as env:
        collector = started(env, n_steps=2)
        assert collector.resume(0, saved) is None
        expected = {"position": 5, "half": (5 + 0.5 + 0.5 + 3) / 4, "is_success": 3 / 4}
        assert collect(collector, ["position", "half"])[1] == pytest.approx(expected)


def test_a_curve_begins_with_its_key_and_then_counts_episodes_without_it():
    curves, history = InfoCurves(Reading(), {"rl": set, "eval": set}, True, set), History()
    assert curves.points("eval", [0, 0, 0], 50, history) == {}
    assert curves.points("rl", [1, 1, 0], 4, history) == {"env/success_rate": 0.25}
    history.append("rl", "env/success_rate", 1, 0.25)
    assert curves.points("eval", [0, 0, 0], 50, history) == {"env/success_rate": 0}


def test_episodes_that_a_new_key_has_missed_do_not_count_against_it():
    curves = InfoCurves(Reading.of(False, ["arrival"]), {"rl": set}, True, set)
    assert curves.points("rl", [0, 0, 32, 0, 0, 0], 32, History()) == {}
    curves.check_all_appeared()
    with pytest.raises(UsageError, match="in 20 training episodes"):
        curves.points("rl", [0, 0, 3, 0, 0, 0], 23, History())


def test_a_run_logs_them_and_is_judged_by_them(tmp_path):
    settings = {"n_eval_episodes": 2, "eval_every_n": 1, "checkpoint_highest": "success_rate"}
    stopping = EarlyStopping(lowest="position", patience=1, min_improvement=1.0)
    with small_ppo(Reporting, tmp_path, log_info=("position",), callbacks=[stopping], **settings) as ppo:
        ppo.run(160)
    glossary.assert_all_declared(ppo)
    history = ppo.history
    assert (ppo.step, ppo.best_checkpoints["highest"]["metric"]) == (32, "env/success_rate")
    for mode, returns, lengths in [
        ("rl", "rl/avg_return", "rl/avg_length"),
        ("eval", "eval/raw_reward_mean/temperature_0.0", "eval/length_mean/temperature_0.0"),
    ]:
        # The track pays 10 x position + time, and an episode's times add up to between 1 and 2.5 for each step.
        position, paid, length = (history.latest(mode, tag)[1] for tag in ("env/position", returns, lengths))
        assert length - 1e-4 <= paid - 10 * position <= 2.5 * length + 1e-4
    policy = traxel.load_policy(tmp_path)
    score = policy.evaluate(Reporting, n_episodes=2)
    assert score.info == {"position": history.latest("eval", "env/position")[1]}
    assert policy.evaluate(Reporting, n_episodes=9, temperature=50).success_rate > 0.5
    without = policy.evaluate(Track, n_episodes=1)
    assert (without.info, without.success_rate) == ({}, None)


@pytest.mark.parametrize(
    ("env", "settings", "n_steps", "message"),
    [
        (Reporting, {"log_info": "postion"}, 16, "never had that key in . training episodes.*Did you mean 'position'"),
        (Track, {"log_info": "profit"}, 16_000, r"never had that key in 2\d training episodes. It is empty"),
        (Track, {"checkpoint_highest": "success_rate", "n_eval_episodes": 20}, 16, "success rate needs 'is_success'"),
        (Reporting, {"log_info": "name"}, 16, r"info\['name'\] must be one number.*'track'"),
        (CompiledReporting, {"log_info": "postion"}, 16, "Did you mean 'position'"),
        (CompiledReporting, {"log_info": "state"}, 16, r"info\['state'\] must be one number"),
    ],
)
def test_a_key_that_never_appears_or_is_no_number_is_refused(env, settings, n_steps, message):
    with pytest.raises(UsageError, match=message), small_ppo(env, **settings) as ppo:
        ppo.run(n_steps)


@pytest.mark.parametrize("log_info", [{"profit": "total"}, ["profit", "profit"], [3], ["is_success", "success_rate"]])
def test_bad_settings_are_refused(log_info):
    with pytest.raises(UsageError, match="log_info"):
        EnvSettings(log_info=log_info)

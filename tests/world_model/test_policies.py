import shutil

import jax
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from tests.support.runs import assert_identical, record_of, small_awr, small_ppo
from tests.support.worlds import Corridor, tiny_serialized_policy
from traxel import UsageError, models
from traxel.models.world.world_model import Steps
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.kinds import PolicyAlone
from traxel.rl.replay.settings import ReplaySpec
from traxel.rl.replay.store import ReplayStore
from traxel.rl.types import Rollout, in_a_row
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import to_named, under


def from_world_model(run, make=small_ppo, env=Corridor, output_dir=None, **settings):
    return make(env, output_dir, **{"model": None, "init_policy_from_world_model_output_dir": run} | settings)


@pytest.mark.slow
def test_acting_through_the_caches_equals_learning_from_windows_and_from_a_replay():
    """Greedy Box actions are the distribution's means. The weights change after 7 steps, and episodes end."""
    space, rng = spaces.Box(-1, 1, (2,)), np.random.default_rng(0)
    network = PolicyAlone(space, spaces.Box(-0.01, 0.01, (2,)), BodySettings(tiny_serialized_policy(), False, 4))
    actor, store = (
        network.actor(),
        ReplayStore(network, Devices(1), capacity=40, location="device", n_envs=2, spec=ReplaySpec(1)),
    )
    store.fill(())

    @jax.jit
    def play(key, carry, replay, observations, done, noise):
        weights, state = network.init(key)

        def act(carry, step):
            action, carry = actor.act(weights, state, carry, step[0], step[2])
            return actor.forget(carry, step[1]), action.sample

        last, samples = jax.lax.scan(act, actor.refresh(weights, state, carry), (observations[:-1], done, noise))
        rollout = Rollout(observations[:-1], samples, np.zeros((7, 2), "f"), done, done, observations[1:], carry)
        replay, indices, _ = store.ring.add(replay, rollout)
        windows = in_a_row(network.history.in_windows(rollout).observation), store.ring.before(replay, indices[14:])[0]
        return (
            last,
            replay,
            in_a_row(samples - noise),
            [network.apply(weights, state, each).parameters[:, :2] for each in windows],
        )

    observations, done = rng.uniform(-1, 1, (15, 2, 2)).astype("f"), np.zeros((14, 2), bool)
    done[[2, 8], 1] = True
    carry, replay = actor.initial_carry(2), store.replay
    for start in (0, 7):
        noise = rng.normal(size=(7, 2, 2)).astype("f")
        carry, replay, acted, learned = play(
            jax.random.key(start), carry, replay, observations[start : start + 8], done[start : start + 7], noise
        )
        assert np.std(acted) > 1e-3
        np.testing.assert_allclose(learned, [acted, acted], atol=1e-6)


def test_the_window_grows_and_then_drops_its_older_half():
    history = PolicyAlone(
        spaces.Discrete(2), spaces.Discrete(2), BodySettings(tiny_serialized_policy(), False, 6)
    ).history
    windows, _ = history.look(history.initial_carry(11)._replace(n_seen=np.arange(11)), np.zeros(11, int))
    assert history.as_steps(windows).n_real.tolist() == [1, 2, 3, 4, 5, 6, 4, 5, 6, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_ppos_first_ratio_is_one_and_a_loaded_policy_repeats_the_run(backend, tmp_path):
    options = {"n_passes": 1, "batch_size": 16, "learning_rate": 0.05, "n_eval_episodes": 2, "max_timestep_eval": 30}
    with small_ppo(
        "CartPole-v1", tmp_path, model=tiny_serialized_policy(observation_range=(-2, 2)), env_backend=backend, **options
    ) as ppo:
        ppo.run(48)
    policy, observations = traxel.load_policy(tmp_path), np.random.default_rng(0).normal(size=(9, 4))
    assert max(value for _, value in ppo.history.get("train", "train/approx_kl")) < 1e-9
    carry, uncached, apply = policy.initial_carry(), [], jax.jit(policy.apply)
    for observation in observations:
        outputs = apply({}, observation, carry)
        carry = outputs["next_carry"]
        uncached.append(int(outputs["action"]))
    assert [policy(observation) for observation in observations] == uncached


def test_the_body_starts_as_the_world_models_and_the_rest_is_fresh(corridor_run, messages):
    model = traxel.load_world_model(corridor_run)
    with from_world_model(corridor_run, world_model_towers="policy") as ppo:
        learner, body = ppo.state.learner, ppo._solution.network.settings.model
    inputs = {"observations": np.array([[3, 2, 1, 2]]), "actions": np.array([[0, 0, 0, 1]])}
    hidden = jax.jit(body.apply)(
        {"params": learner.weights["torso"], **learner.model_state["torso"]}, Steps(**inputs, n_real=np.array([4]))
    )
    # The world model's termination head reads its hidden state at the same token.
    logit = hidden @ model.weights["outcome_head/kernel"][:, 1] + model.weights["outcome_head/bias"][1]
    np.testing.assert_allclose(logit, model(inputs)["termination_logit"][:, -1], atol=1e-5)
    assert_identical(to_named(learner.weights["torso"]), under("torso", model.weights))
    assert not np.array_equal(learner.weights["value_torso"]["positions"], model.weights["torso/positions"])
    assert not any(map(np.any, jax.tree.leaves(learner.slots)))
    assert "\n  torso/block_0/attention/key/kernel" in messages.text


@pytest.mark.slow
@pytest.mark.parametrize("make", [small_ppo, small_awr])
def test_a_frozen_body_stays_and_a_resume_needs_no_world_model(corridor_run, tmp_path, make):
    copy = shutil.copytree(corridor_run, tmp_path / "wm")
    options = {"output_dir": tmp_path / "run", "world_model_towers": "value"}
    with from_world_model(copy, make, freeze_world_model_towers=True, **options) as trainer:
        first = to_named(trainer.state.weights)
        trainer.run(32)
    weights = record_of(tmp_path / "run")["weights"]
    assert {name.partition("/")[0] for name in first if (first[name] != weights[name]).any()} == {
        "torso",
        "policy_head",
        "value_head",
    }
    shutil.rmtree(copy)
    with from_world_model(copy, make, **options) as trainer:
        assert_identical(to_named(trainer.state.weights), weights)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, r"world model observes Discrete\(5, start=1\) .* here they are Box"),
        ({"model": tiny_serialized_policy(vocab_size=9)}, "vocab_size is 8 in the world model, and 9 in this policy"),
        (
            {"model": models.TransformerDecoder(None, 16, 64, 1, 2, 64)},
            r"dense_0/bias: float32\[32\] in the checkpoint, float32\[64\] now",
        ),
        ({"model": models.MLP()}, "torso is a TransformerDecoder, and model is a MLP"),
        ({"len_history_for_policy": 3}, "even number"),
        ({"len_history_for_policy": 40}, "max_len is 64"),
        ({"two_towers": False, "world_model_towers": "value"}, "one body for all"),
        ({"normalize_observations": True}, "would be ignored"),
        ({"run": None, "freeze_world_model_towers": True}, "no body is copied"),
        (
            {"run": None, "env": "CartPole-v1", "model": tiny_serialized_policy()},
            "Set SerializedPolicy.observation_range",
        ),
    ],
)
def test_a_misfit_is_refused_with_both_sides(corridor_run, settings, message):
    with pytest.raises(UsageError, match=message):
        from_world_model(**{"run": corridor_run} | settings)


def test_a_scaled_mlp_reads_no_actions_and_so_needs_no_bounds_on_them():
    seen, acted = spaces.Box(-1, 1, (2,)), spaces.Box(-np.inf, np.inf, (1,))
    network = PolicyAlone(seen, acted, BodySettings(models.ScaledMLP((4,))))
    weights, state = jax.jit(network.init)(jax.random.key(0))
    assert np.isfinite(network.apply(weights, state, np.ones((3, 2), "f")).parameters).all()

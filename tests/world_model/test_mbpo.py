import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from tests.support import glossary
from tests.support.runs import assert_same_run
from tests.support.worlds import Cutter, assert_knows_the_ramps_end, logged_ramps, small_mbpo
from traxel import UsageError, models, rl, world_model
from traxel.trainer import linear_decay


class Aim(rl.CompiledEnv):
    """One step, which pays best if the action is half the observation."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, key):
        target = jax.random.uniform(key, (1,), minval=-1, maxval=1)
        return target, target

    def step(self, target, action, key):
        return rl.EnvStep(target, target, -10 * jnp.square(action - target / 2).sum(), True)


@pytest.mark.slow
def test_a_policy_learns_from_simulated_steps_and_a_learned_termination(tmp_path):
    sizes = {"n_interactions_per_epoch": 100, "min_replay_size": 200, "replay_capacity": 1000, "batch_size": 64}
    of_model = {"n_world_model_updates": 600, "world_model_batch_size": 32, "world_model_learning_rate": 0.01}
    of_sac = {"learning_rate": 0.01, "entropy_weight": 0.01, "model": models.MLP((32,), out_activation=True)}
    with small_mbpo(Aim, tmp_path, real_ratio=0.01, n_simulated_steps=2000, **sizes, **of_model, **of_sac) as mbpo:
        mbpo.run(200)
    np.testing.assert_allclose(mbpo.policy([[-0.6], [0.0], [0.6]]).ravel(), [-0.3, 0, 0.3], atol=0.1)
    assert mbpo.history.latest("simulated", "simulated/termination_rate")[1] > 0.95
    np.testing.assert_allclose(traxel.load_world_model(tmp_path).predict([[[0.6]]], [[[0.3]]]).rewards, 0, atol=0.5)


@pytest.mark.slow
def test_rollouts_follow_the_horizon_and_the_given_rules_and_updates_wait_for_them(tmp_path):
    rules = {"done_fn": lambda before, after: False, "reward_fn": lambda before, after: 7.0}
    rules |= {"max_disagreement": None, "disagreement_penalty": 0}
    with small_mbpo(output_dir=tmp_path, simulated_horizon=linear_decay(1, 32, 5), gamma=0.5, **rules) as mbpo:
        mbpo.run(48)
        simulated, real = mbpo.state.learner.extras["simulated"], mbpo.replay.transitions()
    assert mbpo.history.get("mbpo", "mbpo/simulated_horizon") == [(32, 3), (48, 5)]
    assert mbpo.history.get("train", "training/n_updates") == [(16, 0), (32, 160), (48, 320)]
    assert mbpo.phase_steps == {"world_model": 6, "simulated": 200}
    assert (simulated.reward == 7).all()
    assert (simulated.discount == 0.5).all()
    is_real = (np.asarray(simulated.observation)[:, None] == real["observations"][None]).all(axis=2).any(axis=1)
    assert is_real.tolist() == [True, False, False, False, False] * 20
    np.testing.assert_array_equal(simulated.next_observation[:4], simulated.observation[1:5])
    assert len(real["rewards"]) == 48
    glossary.assert_all_declared(mbpo)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dataset", "prefill_dataset"])
def test_it_learns_from_logged_steps_and_resumes_exactly_from_every_part(name, tmp_path):
    cutter, is_offline = Cutter(), name == "dataset"
    options = {"n_world_model_updates": 200, "world_model_learning_rate": 0.01, "n_updates_per_round": 1}
    with small_mbpo(output_dir=tmp_path / "whole", monitor=cutter, **{name: logged_ramps(3)}, **options) as mbpo:
        mbpo.run(32)
        mbpo.reset(tmp_path / "broken")
        while mbpo.step < 32:
            with cutter.cutting():
                mbpo.run_until(32)
            mbpo.reset()
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert mbpo.history.get("train", "training/n_updates") == [(16, 16), (32, 32)]
    assert ("mbpo/new_play_loss" in mbpo.history.metrics_for_mode("mbpo")) != is_offline
    if is_offline:
        assert_knows_the_ramps_end(tmp_path / "whole", 3)
    else:
        with small_mbpo(output_dir=tmp_path / "whole", **options) as without_the_data:
            assert [change.name for change in without_the_data.changes] == ["prefill_dataset"]


def test_done_outside_ends_at_either_bound_of_any_element():
    done = world_model.DoneOutside({0: (0.7, np.inf), 2: (-0.25, 0.25)})
    observations = jnp.array([[1, 9, 0], [0.5, 0, 0], [1, 0, 0.25], [1, 0, -0.3], [np.nan, 0, 0]])
    assert done(None, observations).tolist() == [False, True, True, True, True]
    with pytest.raises(UsageError, match="must map indices to"):
        world_model.DoneOutside({0: (1, 0)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"len_history_for_policy": 2}, "sees one observation"),
        ({"env": "CartPole-v1"}, "needs Box actions"),
        ({"n_step_return": 3}, "n_step_return must be 1"),
        ({"simulated_horizon": 2.5}, "whole number from 1 to 100"),
        ({"done_fn": world_model.DoneOutside({3: (0, 1)})}, "vectors, with an element 3"),
        ({"real_ratio": 1}, "no batch holds a simulated step"),
        ({"n_simulated_steps": 150}, "such as 200"),
    ],
)
def test_misuse_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        small_mbpo(**settings)

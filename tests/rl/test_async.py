import numpy as np
import optax
import pytest

from tests.support import events
from tests.support.runs import assert_identical, small_ppo
from traxel import UsageError
from traxel.rl.collectors.host_actor import HostActor
from traxel.rl.envs.jax.classic_control import CartPole


def test_the_policy_is_exactly_one_epoch_old_and_the_ratio_is_taken_against_it(tmp_path, monkeypatch):
    acted, learned, take = [], [], HostActor.take_weights

    def spy(self, weights, model_state):
        acted.append(np.array(weights["policy_head"]["kernel"]))
        take(self, weights, model_state)

    monkeypatch.setattr(HostActor, "take_weights", spy)
    with small_ppo(
        "CartPole-v1", tmp_path, async_mode=True, n_passes=1, batch_size=16, optimizer=optax.adam, learning_rate=0.1
    ) as ppo:
        for _ in range(4):
            learned.append(np.array(ppo.state.weights["policy_head"]["kernel"]))
            ppo.train_epoch()
    assert_identical(acted, [learned[0], *learned[:3]])
    first, *later = [kl for _, kl in ppo.history.get("train", "train/approx_kl")]
    assert first < 1e-9 < min(later)
    assert {"timing/trajectory_collection", "timing/waiting_for_learner"} < set(events.scalars(tmp_path / "timing"))


def test_a_compiled_environment_is_refused():
    with pytest.raises(UsageError, match="async_mode is for host environments"):
        small_ppo(CartPole, async_mode=True)

"""Each case runs in a process with four virtual devices."""

import tempfile

import jax
import numpy as np
import optax
import pytest

from examples.bit_flipping import BitFlipping
from tests.support.resumable import gan
from tests.support.runs import run_python, small_awr, small_dqn, small_iql, small_loop, small_ppo, small_td3
from traxel.trainer.schedules.scheduled import Clock

SGD = {"optimizer": optax.sgd, "learning_rate": 0.1}
GENTLE_SGD = SGD | {"max_gradient_norm": 0.1}
CASES = {
    "loop": lambda folder, **settings: small_loop(folder, shard_weights=True, task={"n_microbatches": 2}, **settings),
    "gan": gan,
    "ppo": lambda folder, **settings: small_ppo("CartPole-v1", folder, n_envs=4, **SGD, **settings),
    "dqn": lambda folder, **settings: small_dqn("CartPole-v1", folder, n_envs=4, **SGD, **settings),
    "hindsight": lambda folder, **settings: small_dqn(
        BitFlipping, folder, n_envs=4, hindsight="future", n_quantiles=3, **SGD, **settings
    ),
    "td3": lambda folder, **settings: small_td3("Pendulum-v1", folder, n_envs=4, **GENTLE_SGD, **settings),
    "iql": lambda folder, **settings: small_iql("Pendulum-v1", folder, n_envs=4, **GENTLE_SGD, **settings),
    "awr": lambda folder, **settings: small_awr("CartPole-v1", folder, n_envs=4, env_backend="gymnasium", **settings),
}


def shard_shape(array):
    assert len(array.devices()) == 4
    return array.addressable_shards[0].data.shape


def compare(case):
    """Each count of devices also goes on from the other's checkpoint."""
    with (
        tempfile.TemporaryDirectory() as root,
        CASES[case](f"{root}/a", n_devices=1) as one,
        CASES[case](f"{root}/b") as four,
    ):
        for first, second in ["ab", "ba"]:
            for trainer in (one, four):
                trainer.reset(None)
            for trainer, folder in [(one, first), (four, second)]:
                trainer.reset(f"{root}/{folder}")
                trainer.run(32)
            assert one.step == four.step
            jax.tree.map(
                lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5, rtol=0), one.state.weights, four.state.weights
            )
        learner, source = four.state.learner, four.state.source
        if case == "loop":
            assert [shard_shape(tree["dense_0"]["kernel"]) for tree in (learner.weights, learner.slots[0][0].mu)] == [
                (4, 2)
            ] * 2
        elif case == "gan":
            assert "all-reduce" in four.update.lower(learner, np.zeros(2, np.uint32), Clock(0.0)).compile().as_text()
        else:
            assert shard_shape(learner.weights["torso"]["dense_0"]["kernel"]) == (4, 8)
            values = [trainer.policy.value(np.ones(4)) for trainer in (one, four)]
            np.testing.assert_allclose(*values, atol=1e-3)
        if case in ("ppo", "dqn"):
            assert shard_shape(source["collector"].observation) == (1, 4)
        if case in ("dqn", "awr"):
            assert shard_shape(four._source.experience._store.replay.transitions.observation) == (25, 4)
        return four.step


@pytest.mark.parametrize(
    "case", ["loop", *(pytest.param(case, marks=pytest.mark.slow) for case in ("gan", "ppo", "dqn", "awr"))]
)
def test_four_devices_split_the_work_and_match_one(case):
    assert (
        run_python(f"from {__name__} import *; print(compare({case!r}))", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
        == "64"
    )

"""What a new run takes from `init_checkpoint`, and what a frozen layer keeps."""

import equinox
import jax
import numpy as np
import optax
import pytest
from flax import linen

import traxel
from tests.support.runs import assert_identical, blobs, record_of, small_awr, small_dqn, small_loop, small_ppo
from traxel import UsageError, rl
from traxel.models import MLP
from traxel.trainer.checkpoints.format.encoding import encode
from traxel.trainer.named_arrays import to_named

INPUTS = blobs(7)[0]


class Normed(linen.Module):
    norm: str = "bn0"

    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(3, name="dense0")(linen.BatchNorm(not train, momentum=0.5, name=self.norm)(x))


def in_equinox():
    linear = equinox.nn.Linear(4, 3, key=jax.random.key(0))
    return equinox.nn.Sequential([equinox.nn.BatchNorm(4, "batch", mode="batch"), linear])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    with small_loop(tmp_path_factory.mktemp("source"), model=Normed) as loop:
        loop.run(5)
        return loop.output_dir, loop.predict(INPUTS)


@pytest.mark.parametrize(
    ("norm", "prefixes"),
    [("bn0", ["bn0", "dense0"]), ("bn0", ["*0"]), ("renamed", {"bn0": "renamed", "dense0": "dense0"})],
)
def test_naming_every_layer_copies_the_whole_model(source, norm, prefixes):
    with small_loop(model=Normed(norm), init_checkpoint=source[0], init_prefixes=prefixes, random_seed=1) as loop:
        assert_identical(loop.predict(INPUTS), source[1])


def test_a_layer_takes_its_state_into_a_policys_body(source):
    with small_ppo(model=Normed, init_checkpoint=source[0], init_prefixes={"bn0": "torso/bn0"}) as ppo:
        state = to_named(ppo.state.learner.model_state)
    assert_identical(state["torso/batch_stats/bn0/mean"], record_of(source[0])["model_state"]["batch_stats/bn0/mean"])
    assert not state["value_torso/batch_stats/bn0/mean"].any()


def test_a_frozen_layer_keeps_the_statistics_that_it_came_with(source):
    with small_loop(model=Normed, init_checkpoint=source[0], task={"frozen_weights": ["bn0"]}) as loop:
        loop.run(3)
        assert_identical(to_named(loop.model_state), record_of(source[0])["model_state"])
        kernel = to_named(loop.weights)["dense0/kernel"]
    assert not np.array_equal(kernel, record_of(source[0])["weights"]["dense0/kernel"])


def test_a_pattern_cannot_be_renamed(source):
    with pytest.raises(UsageError, match=r"cannot rename the pattern 'bn\*'"):
        small_loop(model=Normed, init_checkpoint=source[0], init_prefixes={"bn*": "bn0"})


def test_equinox_state_that_was_stored_by_number_still_opens(tmp_path):
    with small_loop(tmp_path, model=in_equinox) as loop:
        loop.run(5)
        expected = loop.predict(INPUTS)
    record = record_of(tmp_path)
    record["model_state"] = {str(number): x for number, x in enumerate(to_named(loop.model_state).values())}
    (tmp_path / "model.pkl").write_bytes(b"".join(encode(record)))
    np.testing.assert_allclose(traxel.load_model(tmp_path, in_equinox)(INPUTS), expected, atol=1e-6)
    for options in [{"init_checkpoint": tmp_path, "init_prefixes": ["layers/0", "layers/1"]}, {"output_dir": tmp_path}]:
        with small_loop(model=in_equinox, **options) as loop:
            assert_identical(loop.predict(INPUTS), expected)


def test_an_optimizer_that_copies_the_weights_copies_those_of_the_checkpoint(source):
    task = {"optimizer": optax.contrib.schedule_free_sgd, "learning_rate": 1e-6}
    with small_loop(model=Normed, init_checkpoint=source[0], task=task, random_seed=1) as loop:
        loop.run(3)
        weights = to_named(loop.weights)
    np.testing.assert_allclose(weights["dense0/kernel"], record_of(source[0])["weights"]["dense0/kernel"], atol=1e-4)


def test_a_target_network_starts_from_the_checkpoint_too(tmp_path):
    with small_dqn(output_dir=tmp_path) as first:
        first.save()
    with small_dqn(init_checkpoint=tmp_path, random_seed=1) as second:
        learner = second.state.learner
    assert_identical(to_named(learner.extras["target"]), record_of(tmp_path)["weights"])
    assert not any(map(np.any, jax.tree.leaves(learner.slots)))


@pytest.mark.slow
def test_a_policy_goes_between_cloning_and_the_trainers_that_have_a_value(tmp_path):
    body, cloned = MLP((8,), "tanh", out_activation=True), tmp_path / "cloned"
    with small_ppo(output_dir=tmp_path / "ppo", trajectory_dump_dir=tmp_path / "data") as ppo:
        ppo.run(64)
    options = {"model": body, "batch_size": 8, "n_interactions_per_epoch": 4, "n_eval_episodes": 0}
    with rl.BehaviorCloning(
        output_dir=cloned, dataset=tmp_path / "data", init_checkpoint=tmp_path / "ppo", **options
    ) as cloning:
        assert_identical(cloning.state.weights["policy_head"], ppo.state.weights["policy_head"])
        cloning.run(4)
    for make in (small_ppo, small_awr):
        with make(model=body) as fresh, make(model=body, init_checkpoint=cloned) as warm:
            assert_identical(warm.state.weights, fresh.state.weights | cloning.state.weights)
            assert_identical(warm.state.learner.model_state, fresh.state.learner.model_state)
    with pytest.raises(UsageError, match="Set normalize_observations as that run did"):
        small_ppo(init_checkpoint=cloned, normalize_observations=True)

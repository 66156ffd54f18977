"""A subclass of `PolicyAndValue` loads as the policy that was trained."""

import jax
import numpy as np
import optax
import pytest

import traxel
from tests.support.networks import OwnBody
from tests.support.worlds import tiny_serialized_policy
from traxel import UsageError, extend, rl
from traxel.models import MLP
from traxel.trainer import Learner

BODY = MLP((8,), "tanh", out_activation=True)
OBSERVATIONS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


class Negated(extend.PolicyAndValue):
    def apply(self, weights, state, windows, key=None):
        outputs = super().apply(weights, state, windows, key)
        return outputs._replace(parameters=-outputs.parameters)


class Contrary(extend.PolicyAndValue):
    def actor(self):
        stock = super().actor()

        def act(*arguments):
            action, carry = stock.act(*arguments)
            return action._replace(in_space=1 - action.in_space), carry

        return stock._replace(act=act)


class Quiet(extend.PolicyAndValue):
    def actor(self):
        return super().actor()._replace(draw_noise=lambda *arguments: 0 * self.distribution.draw_noise(*arguments))


class Idle(rl.PolicyBasedTrainer):
    @extend.flat_settings
    def __init__(self, kind, output_dir, env="CartPole-v1", *, shared: extend.RLSettings):
        self._kind = kind
        super().__init__(env, None, output_dir, shared)

    def solve(self, problem):
        network = self._kind(problem.observation_space, problem.action_space, problem.body, two_towers=False)
        algorithm = extend.Algorithm(
            lambda key: Learner(*network.init(key), ()), network.actor(), lambda learner, *_: (learner, {})
        )
        return extend.Solution(algorithm, network, extend.Pace(problem.n_envs), {})


def saved(kind, folder, model=BODY, **settings):
    """One seed gives every kind the same weights."""
    with Idle(kind, folder, model=model, random_seed=0, n_eval_episodes=0, **settings) as trainer:
        trainer.save()
    return folder


@pytest.mark.smoke
@pytest.mark.parametrize("kind", [Negated, Contrary])
def test_it_acts_as_in_training_with_or_without_its_source(tmp_path, kind):
    stock = traxel.load_policy(saved(extend.PolicyAndValue, tmp_path / "stock"))
    saved(kind, tmp_path / "own")
    for model in (None, kind):
        policy = traxel.load_policy(tmp_path / "own", model)
        assert policy(OBSERVATIONS).tolist() == (1 - stock(OBSERVATIONS)).tolist()
        assert policy(OBSERVATIONS[0]) == policy.apply({}, OBSERVATIONS[0])["action"] == 1 - stock(OBSERVATIONS[0])
        np.testing.assert_allclose(policy.value(OBSERVATIONS), stock.value(OBSERVATIONS), atol=1e-6)
    with pytest.raises(UsageError, match=f"a body alone would not act as its class {kind.__name__} did"):
        traxel.load_policy(tmp_path / "own", BODY)


@pytest.mark.slow
def test_it_keeps_its_memory_its_noise_and_its_gradients(tmp_path):
    folder = saved(Negated, tmp_path / "run", OwnBody(), len_history_for_policy=2)
    exported, from_source = (traxel.load_policy(folder, model, seed=0) for model in (None, (Negated, OwnBody)))

    def results(policy):
        gradients = jax.grad(lambda weights: policy.apply(weights, OBSERVATIONS)["action_parameters"][:, 0].sum())
        actions = [policy(OBSERVATIONS * scale, temperature=0.01) for scale in (1, -1, 2)]
        return np.hstack([*actions, policy.value(OBSERVATIONS), optax.tree.norm(gradients(policy.weights))])

    np.testing.assert_allclose(results(exported), results(from_source), atol=1e-5)
    scores = [policy.evaluate(n_episodes=2, seed=0) for policy in (exported, from_source)]
    np.testing.assert_array_equal(*(score.returns for score in scores))
    exported.export(tmp_path / "policy.stablehlo")


@pytest.mark.slow
def test_it_acts_through_its_own_apply_with_a_serialized_body(tmp_path):
    body = tiny_serialized_policy(n_layers=1, observation_range=(-3, 3))
    stock, own = (
        traxel.load_policy(saved(kind, tmp_path / kind.__name__, body)) for kind in (extend.PolicyAndValue, Negated)
    )
    assert own(OBSERVATIONS).tolist() == (1 - stock(OBSERVATIONS)).tolist()


def test_noise_of_its_own_needs_the_source(tmp_path):
    with pytest.raises(UsageError, match=r"noise of its own.*`model=`"):
        traxel.load_policy(saved(Quiet, tmp_path))
    policy = traxel.load_policy(tmp_path, Quiet)
    assert policy(OBSERVATIONS, temperature=100).tolist() == policy(OBSERVATIONS).tolist()

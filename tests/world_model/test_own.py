"""World models of the user's own architecture."""

import shutil

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from gymnasium import spaces

import traxel
from examples.gru_world_model import GRUWorldModel
from tests.support.runs import assert_same_run, small_ppo
from tests.support.worlds import Corridor, small_simple, train_unscored
from traxel import UsageError, models, rl, supervised, world_model
from traxel.inference.batching import with_vmap_rule
from traxel.inference.network_specs import rebuild_module, spec_of
from traxel.models.adapters import as_model
from traxel.models.world.own.model import as_world_model
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.from_world_model import with_world_models_body

SPACES = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)


class Echo(rl.CompiledEnv):
    """Shows the action before the last, which only a model with a memory can predict."""

    observation_space = spaces.Dict(choice=spaces.Discrete(2), lamp=spaces.Box(0, 255, (1, 1), np.uint8))
    action_space, max_episode_steps = spaces.Discrete(2), 6

    @staticmethod
    def show(actions):
        return {"choice": actions, "lamp": (255 * actions[..., None, None]).astype("uint8")}

    def reset(self, key):
        return jnp.int32(0), self.show(jnp.int32(0))

    def step(self, last, action, key):
        return rl.EnvStep(action, self.show(last), 1.0 * action, False)


def train(folder, model, inputs=None, steps=2):
    inputs = inputs or world_model.episode_inputs(env_name=Corridor, n_steps=40, window=3, batch_size=4)
    return train_unscored(folder, model, inputs, steps, learning_rate=0.02)


def side_by_side(inputs):
    return jnp.concatenate([inputs["observations"], inputs["actions"]], axis=-1)


def named(outputs):
    return {"change": outputs[..., 2:], "reward": outputs[..., 0], "termination_logit": outputs[..., 1]}


def pair(apply):
    return (lambda key, inputs: {"scale": jnp.zeros(())}), lambda weights, inputs: apply(weights["scale"], inputs)


def silent(inputs):
    return named(jnp.zeros((*inputs["actions"].shape[:2], 2 + inputs["observations"].shape[2])))


class InNNX(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.linear = nnx.BatchNorm(7, rngs=rngs), nnx.Linear(7, 7, rngs=rngs)

    def __call__(self, inputs):
        return named(self.linear(self.norm(side_by_side(inputs))))


class InEquinox(equinox.Module):
    linear: equinox.nn.Linear

    def __init__(self, key):
        self.linear = equinox.nn.Linear(7, 7, key=key)

    def __call__(self, inputs):
        return named(jax.vmap(self.linear)(side_by_side(inputs)))


class Bigram(linen.Module):
    shift: int = 1

    @linen.compact
    def __call__(self, tokens):
        return linen.Embed(6, 6)(jnp.pad(tokens, [(0, 0), (self.shift, 0)])[:, : tokens.shape[1]])


@pytest.fixture(scope="module")
def echo_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("echo")
    train(folder, GRUWorldModel(8), world_model.episode_inputs(env_name=Echo, n_steps=300, window=3), steps=150)
    return folder


@pytest.mark.slow
def test_a_recurrent_model_recalls_earlier_steps_without_its_source(echo_run):
    prediction = traxel.load_world_model(echo_run).predict(Echo.show(np.zeros((1, 2), int)), [[1, 0, 1, 1, 0, 0]])
    assert prediction.observations["choice"].tolist() == [[1, 0, 1, 1, 0]]
    np.testing.assert_allclose(prediction.observations["lamp"].ravel() / 255, [1, 0, 1, 1, 0], atol=0.2)
    np.testing.assert_allclose(prediction.rewards, [[0, 1, 1, 0, 0]], atol=0.15)


@pytest.mark.slow
def test_its_features_start_a_policy_that_resumes_and_loads_without_it(echo_run, tmp_path):
    copy, weights = shutil.copytree(echo_run, tmp_path / "wm"), traxel.load_world_model(echo_run).weights
    settings = {"model": None, "init_policy_from_world_model_output_dir": copy}
    with small_ppo(Echo, tmp_path / "whole", **settings) as ppo:
        learner, network = ppo.state.learner, ppo._solution.network
        features = network.features(learner.weights, learner.model_state, Echo.show(np.arange(2)))[0]["torso"]
        ppo.run(64)
        ppo.reset(tmp_path / "parts")
        ppo.run(32)
    kernel, bias = (weights[f"torso/network/encoder/{name}"] for name in ("kernel", "bias"))
    np.testing.assert_allclose(features, np.tanh([[1, 0, -1], [0, 1, 1]] @ kernel + bias), atol=1e-6)
    shutil.rmtree(copy)
    with small_ppo(Echo, tmp_path / "parts", **settings) as ppo:
        ppo.run(32)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    seen = Echo.show(np.array(1))
    assert traxel.load_policy(tmp_path / "parts")(seen) == ppo.policy(seen)


def assert_export_predicts_as_source(run, source):
    exported, from_source = (
        traxel.load_world_model(run, model).predict([[1, 2]], [[1, 1, 0]], temperature=1) for model in (None, source)
    )
    np.testing.assert_allclose(exported, from_source, atol=1e-6)
    assert np.ptp(exported.rewards) > 0


@pytest.mark.slow
def test_a_language_model_of_ones_own_trains_and_is_exported_but_has_no_torso(tmp_path):
    model = models.SerializedModel(Bigram())
    train(tmp_path, model)
    assert_export_predicts_as_source(tmp_path, model)
    with pytest.raises(UsageError, match=r"has no torso .* Set n_imagined_steps"):
        small_ppo(Corridor, model=None, init_policy_from_world_model_output_dir=tmp_path)


@pytest.mark.slow
def test_simple_trains_one_with_its_state_and_keeps_it_in_its_checkpoint(tmp_path):
    with small_simple(Corridor, tmp_path, world_model=InNNX, n_world_model_updates=3) as simple:
        simple.run(32)
    assert traxel.load_world_model(tmp_path).model_state["state/torso/network/norm/mean"].any()
    assert_export_predicts_as_source(tmp_path, InNNX)


@pytest.mark.slow
def test_a_policy_imagines_in_one_without_a_torso_and_resumes_without_it(tmp_path):
    train(tmp_path / "wm", InEquinox)
    assert_export_predicts_as_source(tmp_path / "wm", InEquinox)
    settings = {"model": None, "init_policy_from_world_model_output_dir": tmp_path / "wm", "n_imagined_steps": 16}
    with small_ppo(Corridor, tmp_path / "policy", normalize_observations=True, **settings) as ppo:
        ppo.run(0)
    shutil.rmtree(tmp_path / "wm")
    with small_ppo(Corridor, tmp_path / "policy", normalize_observations=True, **settings) as resumed:
        assert (resumed.phase_steps, resumed.changes) == ({"imagined": 16}, [])
        assert resumed.state.weights["torso"].keys() == {"dense_0", "dense_1"}


def test_a_network_that_jax_cannot_export_loads_with_its_source(tmp_path):
    def on_the_host(scale, inputs):
        return silent(inputs) | {"reward": scale + jax.pure_callback(np.cos, *[inputs["actions"][..., 0]] * 2)}

    train(tmp_path, pair(on_the_host))
    with pytest.raises(UsageError, match="pass the same network as `model=`"):
        traxel.load_world_model(tmp_path)
    with pytest.raises(UsageError, match="opens only with its source"):
        small_ppo(Corridor, model=None, init_policy_from_world_model_output_dir=tmp_path)
    left, right = traxel.load_world_model(tmp_path, pair(on_the_host)).predict([[2]], [[0, 1]]).rewards[0]
    assert left < right


def test_an_axis_of_members_makes_an_ensemble():
    def two_members(scale, inputs):
        return silent(inputs) | {"change": jnp.stack([inputs["observations"], -inputs["observations"]], axis=2)}

    model = as_world_model(pair(two_members)).suited_to(SPACES, 2)
    inputs = {"observations": np.full((1, 2, 2), 0.5, "f"), "actions": np.zeros((1, 2), "i")}
    outputs, _ = jax.jit(model.init_with_output)(jax.random.key(0), inputs)
    assert (model.has_disagreement, model.has_noise, model.body()) == (True, True, None)
    assert (outputs["disagreement"][0, 1], outputs["observation_loss"][0, 1]) == (0.5, 0.25)


def test_an_export_can_be_mapped_over_inputs_and_over_weights_with_gradients():
    source, rng = as_model(linen.Dense(1, use_bias=False)), np.random.default_rng(0)
    exported = with_vmap_rule(rebuild_module(spec_of(source, np.zeros((1, 2), "f"))))
    kernels, inputs = rng.normal(size=(3, 2, 1)).astype("f"), rng.normal(size=(3, 4, 2)).astype("f")

    def total(kernel, inputs):
        return exported.apply({"kernel": kernel}, {}, inputs, None, False)[0].sum()

    totals, gradients = jax.jit(jax.vmap(jax.value_and_grad(total)))(kernels, inputs)
    np.testing.assert_allclose(totals, (inputs @ kernels).sum(axis=(1, 2)), atol=1e-5)
    np.testing.assert_allclose(gradients[..., 0], inputs.sum(axis=1), atol=1e-5)
    shared = jax.jit(jax.vmap(total, (None, 0)))(kernels[0], inputs)
    np.testing.assert_allclose(shared, (inputs @ kernels[0]).sum(axis=(1, 2)), atol=1e-5)


@pytest.mark.slow
def test_a_policy_that_imagines_may_keep_a_body_of_its_own(echo_run):
    own = models.MLP((3,))
    given = BodySettings(own, True, init_policy_from_world_model_output_dir=echo_run, world_model_towers="none")
    assert with_world_models_body(given, [], is_imagined=True) == (given, False)
    with pytest.raises(UsageError, match="and model is a MLP"):
        with_world_models_body(given, [])


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda scale, x: x["observations"], "gives no dict"),
        (lambda scale, x: x["states"], r"fails on a batch .* maps \{'observations'"),
        (lambda scale, x: silent(x) | {"done": scale}, r"gives the keys \[.*'done'"),
        (
            lambda scale, x: silent(x) | {"change": x["actions"]},
            r"'change' must have shape \[1, 2, 2\], but has \[1, 2, 3\]",
        ),
        (lambda scale, x: silent(x) | {"change": scale * x["observations"][:, ::-1]}, "'change' .* on a later one"),
        (lambda scale, x: silent(x) | {"features": x["actions"]}, "'features' depend on an action"),
    ],
)
def test_a_breach_of_the_protocol_is_refused(apply, message):
    with pytest.raises(UsageError, match=message):
        as_world_model(pair(apply)).suited_to(SPACES, 3)


@pytest.mark.parametrize(
    ("network", "message"),
    [(Bigram(shift=0), "sees the token that it is to predict"), (linen.Dense(3), "must map tokens")],
)
def test_a_sequence_model_must_be_a_language_model(network, message):
    with pytest.raises(UsageError, match=message):
        models.SerializedModel(network).suited_to(SPACES, 2)


def test_a_network_that_is_no_world_model_gets_the_raw_steps_for_a_loss_of_its_own():
    network = pair(lambda scale, inputs: {"guess": scale * inputs["observations"]})
    inputs = world_model.episode_inputs(env_name=Corridor, n_steps=40, window=3, batch_size=4)
    with supervised.train(None, network, inputs, loss_fn=lambda outputs, _: outputs["guess"], steps=0) as loop:
        assert loop.weights.keys() == {"scale"}
    with pytest.raises(UsageError, match=r"gives the keys \['guess'\].* to a dict of 'change'"):
        train(None, network, inputs)

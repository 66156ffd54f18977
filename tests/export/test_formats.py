"""Each export, run by its own runtime in a process without Traxel, does what the loaded network does."""

import functools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from flax import linen, nnx
from gymnasium import spaces
from safetensors import safe_open
from safetensors.numpy import load_file

import traxel
from tests.export import run_exports
from tests.support.envs import Strict
from tests.support.networks import OwnBody
from tests.support.runs import (
    blobs,
    files_of,
    record_of,
    small_awr,
    small_dqn,
    small_iql,
    small_loop,
    small_ppo,
    small_sac,
    small_td3,
)
from tests.support.shops import Shop, shop_with_prices
from tests.support.worlds import tiny_serialized_policy
from traxel import UsageError, supervised
from traxel.export import onnx
from traxel.export.exportable import named_leaves
from traxel.models import MLP, NatureCNN, TransformerLM

pytestmark = pytest.mark.usefixtures("flags_for_tensorflow")

RNG = np.random.default_rng(0)
NESTED = spaces.Dict(
    {"Pixels!": spaces.Box(0, 255, (3, 3), np.uint8), "gears": spaces.MultiDiscrete([2, 3], start=[5, -1])}
)
FAST = {"learning_rate": 0.05}
GRU = {"memory": "gru", "memory_size": 4}


class Case(NamedTuple):
    """`inputs` and `expected` are batches of 7, by the names that the manual gives."""

    trained: Any
    inputs: dict
    expected: dict


def trained_policy(folder, env, make=None, **settings):
    with (make or functools.partial(small_ppo, **FAST))(env, folder, **settings) as trainer:
        trainer.run(64)
    return traxel.load_policy(folder, OwnBody if "model" in settings else None)


def plain_case(policy):
    observations = RNG.normal(size=(7, *policy.observation_space.shape)).astype(np.float32)
    return Case(
        policy, {"observation": observations}, {"action": policy(observations), "value": policy.value(observations)}
    )


def classifier(folder):
    with small_loop(folder) as loop:
        loop.run(10)
    model, inputs = traxel.load_model(folder), blobs(7)[0]
    return Case(model, {"inputs": inputs}, {"outputs": model(inputs)})


def with_memory(folder):
    actions = spaces.MultiDiscrete([2, 4], start=[1, -2])
    policy = trained_policy(folder, lambda: Strict(NESTED, actions), len_history_for_policy=3)
    earlier, now = (
        {"Pixels!": RNG.integers(0, 256, (7, 3, 3), np.uint8), "gears": RNG.integers([5, -1], [7, 2], (7, 2), np.int32)}
        for _ in range(2)
    )
    has_begun = np.arange(7) % 3 < 2
    policy(earlier)
    policy.reset(~has_begun)
    inputs = {"observation_pixels_": now["Pixels!"], "observation_gears": now["gears"]}
    inputs |= {
        f"carry_past_{name}": np.stack([earlier[key]] * 2, 1)
        for name, key in [("pixels_", "Pixels!"), ("gears", "gears")]
    }
    second = np.where(has_begun[:, None], earlier["gears"], now["gears"])
    expected = {"value": policy.value(now), "action": policy(now), "next_carry_has_begun": np.ones(7, bool)}
    expected["next_carry_past_gears"] = np.stack([second, now["gears"]], 1)
    return Case(policy, inputs | {"carry_has_begun": has_begun}, expected)


def recurrent(folder):
    policy = trained_policy(folder, "Pendulum-v1", memory="lstm", memory_size=4)
    earlier, now = RNG.normal(size=(2, 7, 3)).astype(np.float32)
    carry, _ = policy.step(None, earlier)
    policy(earlier)
    expected = {"value": policy.value(now), "action": policy(now)}
    expected |= named_leaves("next_carry", policy.step(carry, now)[0])
    return Case(policy, {"observation": now, **named_leaves("carry", carry)}, expected)


def shop_case(policy, **masks):
    seen = {"day": RNG.uniform(0, 9, (7, 1)).astype(np.float32), "stock": RNG.integers(0, 4, 7, np.int32)}
    carry, _ = policy.step(None, seen, **masks)
    policy(seen, **masks)
    expected = {"value": policy.value(seen, **masks)}
    if isinstance(actions := policy(seen, **masks), dict):
        prices, switch = actions["sale/prices"]
        expected |= {"action_order": actions["order"], "action_sale_prices_0": prices, "action_sale_prices_1": switch}
    else:
        expected["action"] = actions
    return Case(policy, named_leaves("observation", seen) | masks | named_leaves("carry", carry), expected)


def with_masks(folder):
    mask = np.eye(4, dtype=bool)[np.arange(7) % 4] | (RNG.random((7, 4)) < 0.3)
    return shop_case(trained_policy(folder, Shop, action_masks=True, **GRU), action_mask=mask)


CASES = {
    "discrete": lambda folder: plain_case(trained_policy(folder, "CartPole-v1")),
    "continuous": lambda folder: plain_case(
        trained_policy(folder, "Pendulum-v1", normalize_observations=True, normalize_rewards=True)
    ),
    "dqn": lambda folder: plain_case(trained_policy(folder, "CartPole-v1", small_dqn, dueling=True, n_quantiles=3)),
    "awr": lambda folder: plain_case(trained_policy(folder, "Pendulum-v1", small_awr)),
    "sac": lambda folder: plain_case(trained_policy(folder, "Pendulum-v1", small_sac)),
    "td3": lambda folder: plain_case(trained_policy(folder, "Pendulum-v1", small_td3)),
    "iql": lambda folder: plain_case(trained_policy(folder, "Pendulum-v1", small_iql)),
    "classifier": classifier,
    "own network": lambda folder: plain_case(trained_policy(folder, "Pendulum-v1", model=OwnBody)),
    "memory": with_memory,
    "recurrent": recurrent,
    "masks": with_masks,
    "nested actions": lambda folder: shop_case(trained_policy(folder, shop_with_prices, **GRU)),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="module")
def cases(folder):
    made = {name: make(folder / name / "run") for name, make in CASES.items()}
    for name, case in made.items():
        for n in (1, 7):
            np.savez(folder / name / f"inputs_{n}.npz", **{key: batch[:n] for key, batch in case.inputs.items()})
    return made


@pytest.mark.parametrize(
    "format", ["stablehlo", *(pytest.param(heavy, marks=pytest.mark.slow) for heavy in ("onnx", "savedmodel"))]
)
def test_an_export_matches_at_batch_1_and_7(cases, folder, format):
    for name, case in cases.items():
        # Only ONNX needs the source of a user's network.
        trained = (
            traxel.load_policy(folder / name / "run") if name == "own network" and format != "onnx" else case.trained
        )
        trained.export(folder / name / f"exported.{format}")
    result = subprocess.run(
        [sys.executable, "-I", Path(__file__).with_name("run_exports.py"), format, folder], capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
    for name, case in cases.items():
        for n in (1, 7):
            outputs = np.load(folder / name / f"{format}_{n}.npz")
            for key, expected in case.expected.items():
                np.testing.assert_allclose(outputs[key], expected[:n], 1e-6, 1e-5, err_msg=f"{name}: {key}")
        if format == "savedmodel":
            tuned = np.load(folder / name / "tuned.npz")
            assert tuned["losses"][1] < tuned["losses"][0]
            assert set(tuned["moved"]) >= {
                key for key in case.trained.weights if "kernel" in key and not key.startswith(("value", "critic"))
            }
    assert np.ptp(cases["continuous"].expected["action"]) > 0.1
    # JAX still works in this process, whatever the exporter patched.
    fresh = traxel.load_policy(folder / "own network" / "run", OwnBody)
    np.testing.assert_allclose(fresh(*cases["own network"].inputs.values()), cases["own network"].expected["action"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "make_env"), [("masks", Shop), ("nested actions", shop_with_prices)])
def test_onnx_plays_whole_episodes_as_the_policy_does(cases, folder, name, make_env):
    policy, path, env = cases[name].trained, folder / name / "exported.onnx", make_env()
    if not path.exists():
        policy.export(path)
    exported = run_exports.onnx(path)
    for seed in range(5):
        policy.reset()
        (seen, info), is_over = env.reset(seed=seed), False
        carry = {f"carry_hidden_{tower}_output": np.zeros((1, 4), np.float32) for tower in ("torso", "value_torso")}
        while not is_over:
            mask = {"action_mask": info["action_mask"][None] > 0} if "action_mask" in info else {}
            outputs = exported(
                {"observation_day": seen["day"][None], "observation_stock": np.int32([seen["stock"]])} | mask | carry
            )
            value, action = (call(seen, action_mask=info.get("action_mask")) for call in (policy.value, policy))
            for key, expected in (named_leaves("action", action) | {"value": value}).items():
                np.testing.assert_allclose(outputs[key][0], expected, atol=1e-5, err_msg=key)
            carry = {key: outputs[f"next_{key}"] for key in carry}
            seen, _, terminated, truncated, info = env.step(action)
            is_over = terminated or truncated
        assert all(abs(state).max() > 0.01 for state in carry.values())


def test_safetensors_hold_weights_statistics_and_a_description(cases, folder, tmp_path):
    record = record_of(folder / "continuous" / "run")
    transposed = np.arange(24, dtype=np.float32).reshape(8, 3).T
    cases["continuous"].trained.with_weights({"torso/dense_0/kernel": transposed}).export(tmp_path / "a", "safetensors")
    expected = record["weights"] | record["model_state"] | {"torso/dense_0/kernel": transposed}
    with safe_open(tmp_path / "a", "numpy") as file:
        np.testing.assert_equal({name: file.get_tensor(name) for name in file.keys()}, expected)  # noqa: SIM118
        assert jax.tree.map(np.shape, expected) == {name: file.get_tensor(name).shape for name in expected}
        metadata = {key: json.loads(text) for key, text in file.metadata().items()}
    assert (metadata["step"], metadata["action_space"]["high"], metadata["network"]["name"]) == (64, [2], "MLP")


def test_safetensors_describe_the_mask_as_an_input(cases, tmp_path):
    cases["masks"].trained.export(tmp_path / "a.safetensors")
    with safe_open(tmp_path / "a.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["inputs"])["action_mask"] == "bool[4]"
        assert set(json.loads(file.metadata()["observation_space"])["spaces"]) == {"day", "stock"}


def test_stablehlo_as_text(cases, tmp_path):
    cases["discrete"].trained.export(tmp_path / "policy.mlir")
    assert "tensor<?x4xf32>" in (tmp_path / "policy.mlir").read_text()


@pytest.mark.parametrize(
    ("to", "format", "message"),
    [
        ("a.bin", None, "Name a format"),
        ("a.bin", "onx", "Did you mean 'onnx'"),
        ("a.onnx", "stablehlo", "named like onnx"),
        ("notes", "stablehlo", "is not a file"),
        ("notes", "savedmodel", "not an earlier result"),
        ("notes/mine.txt/a.stablehlo", None, "Cannot write"),
        ("new/", "stablehlo", "names a folder"),
        ("notes/model.pkl", "safetensors", "a run's own file"),
        ("notes/mine.txt", "onnx", r"onnx extra.*pip install '\.\[onnx\]'"),
        ("new", "savedmodel", r"pip install '\.\[tensorflow\]'"),
        ("new", "safetensors", r"pip install '\.\[safetensors\]'"),
    ],
)
def test_a_refused_export_changes_nothing(cases, tmp_path, monkeypatch, to, format, message):
    for module in ("jax2onnx", "tensorflow", "safetensors.numpy"):
        monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("keep")
    with pytest.raises(UsageError, match=message):
        cases["discrete"].trained.export(f"{tmp_path}/{to}", format, overwrite=True)
    assert (files_of(tmp_path), len(list(tmp_path.rglob("*")))) == ({"notes/mine.txt": b"keep"}, 2)


def test_onnx_says_what_it_cannot_do(cases, folder, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match=r"ONNX is made from its source.*`model=`"):
        traxel.load_policy(folder / "own network" / "run").export(tmp_path / "a.onnx")
    monkeypatch.setattr(onnx, "MAX_BYTES", 100)
    with pytest.raises(UsageError, match="ONNX holds 100"):
        cases["discrete"].trained.export(tmp_path / "a.onnx")


def test_a_folder_of_the_users_is_never_taken_for_an_old_savedmodel(cases, tmp_path):
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets" / "thesis.txt").write_text("keep")
    with pytest.raises(UsageError, match="not an earlier result"):
        cases["discrete"].trained.export(tmp_path, "savedmodel")


class Pooled(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.max_pool(linen.Conv(2, (3, 3))(x), (2, 2), (2, 2))
        return linen.Dense(3)(x.reshape(x.shape[0], -1))


class Dropping(nnx.Module):
    def __init__(self):
        self.layer, self.dropout = nnx.Linear(16, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.dropout(self.layer(x.reshape(x.shape[0], -1)))


class Halving(linen.Module):
    """JAX cannot differentiate a loop whose length depends on the data."""

    @linen.compact
    def __call__(self, x, train=False):
        x = linen.Dense(3)(x.reshape(x.shape[0], -1))
        return x if train else jax.lax.while_loop(lambda x: abs(x).max() > 100, lambda x: x / 2, x)


IMAGES = RNG.normal(size=(5, 4, 4, 1)).astype(np.float32), np.arange(5) % 3
TOKENS = (RNG.integers(1, 3, (5, 4), np.int32),) * 2


def trained_model(folder, network, examples=IMAGES):
    with supervised.Loop(network, supervised.TrainTask(examples, batch_size=5), None, folder, random_seed=0) as loop:
        loop.run(1)
    return traxel.load_model(folder, network)


def assert_export_matches(model, path, inputs):
    model.export(path)
    outputs = getattr(run_exports, path.suffix[1:])(path)({"inputs": inputs})
    np.testing.assert_allclose(outputs["outputs"], model(inputs), atol=1e-5)


@pytest.mark.slow
@pytest.mark.smoke
@pytest.mark.parametrize(
    ("network", "examples"),
    [(lambda: MLP((4, 3), "relu"), IMAGES), (lambda: TransformerLM(3, 8, 8, 1, 2, 4), TOKENS), (Dropping, IMAGES)],
    ids=["relu", "transformer", "nnx"],
)
def test_every_format_works_with_the_installed_libraries(tmp_path, network, examples):
    model = trained_model(tmp_path, network, examples)
    for format in ("onnx", "savedmodel", "stablehlo"):
        assert_export_matches(model, tmp_path / f"a.{format}", examples[0])
    model.export(tmp_path / "a.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "a.safetensors"), model.weights | model.model_state)


@pytest.mark.slow
@pytest.mark.parametrize("network", [Pooled, lambda: NatureCNN((2,), (2,), (2,), 3)])
def test_onnx_of_convolutional_networks(tmp_path, network):
    assert_export_matches(trained_model(tmp_path, network), tmp_path / "a.onnx", IMAGES[0])


class AsOnATpu(linen.Module):
    """Rounds what it multiplies, as an accelerator does by default. ONNX is traced for any batch size, and does not."""

    @linen.compact
    def __call__(self, x):
        x = x.reshape(x.shape[0], -1)
        if isinstance(x.shape[0], int) and jax.config.jax_default_matmul_precision != "highest":
            x = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=4)
        return linen.Dense(3)(x)


@pytest.mark.slow
def test_onnx_is_checked_at_full_precision(tmp_path):
    model = trained_model(tmp_path, AsOnATpu)
    with jax.default_matmul_precision("default"):  # Tests otherwise run at the highest.
        model.export(tmp_path / "a.onnx")
    kernel, bias = (next(x for name, x in model.weights.items() if name.endswith(end)) for end in ("kernel", "bias"))
    outputs = run_exports.onnx(tmp_path / "a.onnx")({"inputs": IMAGES[0]})["outputs"]
    np.testing.assert_allclose(outputs, IMAGES[0].reshape(5, -1) @ kernel + bias, atol=1e-5)


@pytest.mark.slow
def test_a_savedmodel_with_no_gradient_has_no_trainable_variables(tmp_path):
    import tensorflow as tf

    assert_export_matches(trained_model(tmp_path, Halving), tmp_path / "a.savedmodel", IMAGES[0])
    loaded = tf.saved_model.load(str(tmp_path / "a.savedmodel"))
    assert (len(loaded.variables), len(loaded.trainable_variables)) == (2, 0)


def test_libraries_that_do_not_fit_are_blamed_and_not_the_network(cases, tmp_path, monkeypatch):
    monkeypatch.delattr("safetensors.numpy.save")
    with pytest.raises(UsageError, match=r"libraries that write safetensors.*Install Traxel again"):
        cases["discrete"].trained.export(tmp_path / "a.safetensors")


@pytest.mark.slow
def test_a_serialized_policy_takes_its_cache_along(tmp_path):
    body = tiny_serialized_policy(observation_range=(-8, 8))
    with small_ppo("Pendulum-v1", tmp_path / "run", model=body, **FAST) as trainer:
        trainer.run(16)
    policy = traxel.load_policy(tmp_path / "run")
    policy.export(tmp_path / "policy.stablehlo")
    exported = jax.export.deserialize(bytearray((tmp_path / "policy.stablehlo").read_bytes()))
    carry = named_leaves("carry", policy.initial_carry(2))
    for observation in RNG.uniform(-1, 1, (6, 2, 3)).astype(np.float32):
        outputs = exported.call(observation, *carry.values())
        np.testing.assert_allclose(outputs["action"], policy(observation), atol=1e-5)
        carry = {name: outputs[f"next_{name}"] for name in carry}

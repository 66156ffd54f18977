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

import traxel
from tests.support.envs import Strict
from tests.support.networks import OwnBody
from tests.support.runs import blobs, files_of, record_of, small_awr, small_dqn, small_loop, small_ppo
from tests.support.worlds import tiny_serialized_policy
from traxel import UsageError, supervised
from traxel.export import onnx
from traxel.export.contract import named_leaves
from traxel.models import NatureCNN

RNG = np.random.default_rng(0)
NESTED = spaces.Dict(
    {"Pixels!": spaces.Box(0, 255, (3, 3), np.uint8), "gears": spaces.MultiDiscrete([2, 3], start=[5, -1])}
)
FAST = {"learning_rate": 0.05}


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


CASES = {
    "discrete": lambda folder: plain_case(trained_policy(folder, "CartPole-v1")),
    "continuous": lambda folder: plain_case(
        trained_policy(folder, "Pendulum-v1", normalize_observations=True, normalize_rewards=True)
    ),
    "dqn": lambda folder: plain_case(trained_policy(folder, "CartPole-v1", small_dqn, dueling=True)),
    "awr": lambda folder: plain_case(trained_policy(folder, "Pendulum-v1", small_awr)),
    "classifier": classifier,
    "own network": lambda folder: plain_case(trained_policy(folder, "Pendulum-v1", model=OwnBody)),
    "memory": with_memory,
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
                key for key in case.trained.weights if "kernel" in key and "value" not in key
            }
    assert np.ptp(cases["continuous"].expected["action"]) > 0.1
    # JAX still works in this process, whatever the exporter patched.
    fresh = traxel.load_policy(folder / "own network" / "run", OwnBody)
    np.testing.assert_allclose(fresh(*cases["own network"].inputs.values()), cases["own network"].expected["action"])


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


@pytest.mark.slow
@pytest.mark.parametrize("network", [Pooled, Dropping, lambda: NatureCNN((2,), (2,), (2,), 3)])
def test_onnx_of_ordinary_networks(tmp_path, network):
    import onnxruntime

    images = RNG.normal(size=(5, 4, 4, 1)).astype(np.float32)
    with supervised.Loop(network, supervised.TrainTask((images, np.arange(5) % 3)), None, tmp_path) as loop:
        loop.save()
    model = traxel.load_model(tmp_path, network)
    model.export(tmp_path / "a.onnx")
    (outputs,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"inputs": images})
    np.testing.assert_allclose(outputs, model(images), atol=1e-5)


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

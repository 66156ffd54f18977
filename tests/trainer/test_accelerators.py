"""Each trainer's programs lower for a GPU and a TPU, and hold nothing that only a CPU has.

Traxel is told that it is on an accelerator, and what it builds for one runs on the CPU. benchmarks/accelerator.py
is the check for a real device.
"""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.accelerators import PLATFORMS, Program, cpu_only_parts, record_programs
from tests.support.envs import Numbered
from tests.support.goals import Point
from tests.support.resumable import OFFLINE, small_cloning
from tests.support.runs import small_awr, small_dqn, small_iql, small_loop, small_ppo, small_sac, small_td3
from tests.support.worlds import small_mbpo, small_simple
from traxel.models import NatureCNN

EVALUATING = {"n_eval_episodes": 1, "max_timestep_eval": 2}
# With a memory, the actor for host environments is compiled, and not replayed in NumPy.
ON_THE_HOST = {"env_backend": "gymnasium", "len_history_for_policy": 2}

TRAINERS = {
    "Loop": small_loop,
    "Loop in bfloat16 microbatches": lambda: small_loop(task={"n_microbatches": 2, "compute_dtype": "bfloat16"}),
    "PPO": lambda: small_ppo("Pendulum-v1", normalize_observations=True, normalize_rewards=True, **EVALUATING),
    "PPO on the host": lambda: small_ppo(**ON_THE_HOST),
    "DQN": lambda: small_dqn(n_step_return=2, double=True, n_quantiles=3, **EVALUATING),
    "DQN with a prioritized replay": lambda: small_dqn(priority_exponent=0.6, **EVALUATING),
    "DQN with a host replay": lambda: small_dqn(replay_location="host", priority_exponent=0.6, **ON_THE_HOST),
    "AWR": lambda: small_awr(**EVALUATING),
    "SAC": lambda: small_sac(**EVALUATING),
    "TD3 with hindsight": lambda: small_td3(Point(), hindsight="future", **EVALUATING),
    "IQL": lambda: small_iql(**EVALUATING),
    "BehaviorCloning": lambda: small_cloning(Numbered, None, len_history_for_policy=2, **OFFLINE, **EVALUATING),
    "SimPLe": lambda: small_simple(n_world_model_updates=3, **EVALUATING),
    "MBPO": lambda: small_mbpo(**EVALUATING),
}


@pytest.fixture
def programs(monkeypatch):
    return record_programs(monkeypatch)


def found_in(programs):
    return {
        (platform, part)
        for each in programs.values()
        for platform in PLATFORMS
        for part in cpu_only_parts(each, platform)
    }


def blank_results(callback, shapes, *arguments, **options):
    """Stands in for a call to the host, which JAX can lower only where the device is there."""
    return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), shapes)


def holds(shapes, weights):
    return collections.Counter(shapes) >= collections.Counter(leaf.shape for leaf in jax.tree.leaves(weights))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.smoke if name == "Loop" else pytest.mark.slow]) for name in TRAINERS]
)
def test_the_update_and_the_actor_suit_an_accelerator(programs, monkeypatch, name):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    if name == "DQN with a host replay":
        monkeypatch.setattr(jax, "pure_callback", blank_results)
    with TRAINERS[name]() as trainer:
        trainer.run(32)
        weights = trainer.state.weights
    assert found_in(programs) == set()
    returns_weights = {holds(each.outputs, weights) for each in programs.values() if holds(each.inputs, weights)}
    assert returns_weights == {True, False}  # An update was seen, and a program that only acts.


@pytest.mark.parametrize(("backend", "stride"), [("tpu", "[4, 4]"), ("cpu", "[1, 1]")])
def test_a_convolutions_stride_is_folded_away_only_on_a_cpu(monkeypatch, backend, stride):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    network = NatureCNN((2,), (8,), (4,), 4)
    traced = jax.jit(network.init_with_output).trace(jax.random.key(0), np.zeros((1, 16, 16, 1), np.uint8))
    assert f"stride = {stride}" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_what_is_built_for_a_cpu_is_found(programs):
    with small_ppo(env_backend="gymnasium") as ppo:
        ppo.run(1)
    found = found_in(programs)
    for platform in PLATFORMS:
        assert (platform, "the CPU rewrites") in found
        assert any(part.startswith("the compiler option xla_cpu_") for each, part in found if each == platform)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_operations_that_the_platform_lacks_are_found(platform):
    def parts_of(function):
        traced = jax.jit(function).trace(jnp.eye(2))
        return list(cpu_only_parts(Program(traced, {}, [], []), platform))

    assert parts_of(lambda x: x @ x) == []
    lapack = jax.ffi.ffi_call("lapack_sgetrf_ffi", jax.ShapeDtypeStruct((2, 2), jnp.float32))
    assert parts_of(lapack) == ["the custom call lapack_sgetrf_ffi"]
    assert [part.partition(":")[0] for part in parts_of(jax.lax.linalg.schur)] == ["an operation with no lowering"]
    with jax.enable_x64():
        assert parts_of(lambda x: x + 1) == ["float64"] * (platform == "tpu")

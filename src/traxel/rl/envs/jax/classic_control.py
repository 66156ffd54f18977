"""JAX ports of Gymnasium's classic-control environments. Each state is Gymnasium's `state` vector."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from traxel.rl.envs.jax.compiled import CompiledEnv, EnvStep


def _box(high: list[float], low: list[float] | None = None) -> spaces.Box:
    bound = np.array(high, np.float32)
    return spaces.Box(-bound if low is None else np.array(low, np.float32), bound)


def _uniform(key: PRNGKeyArray, low: list[float], high: list[float]) -> Array:
    return jax.random.uniform(key, (len(low),), jnp.float32, jnp.array(low), jnp.array(high))


def _wrap_angle(angle: Array) -> Array:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class CartPole(CompiledEnv):
    """State: the cart's position and speed, the pole's angle and spin."""

    _TRACK_END, _FALLEN_ANGLE = 2.4, math.radians(12)
    observation_space = _box([2 * _TRACK_END, np.inf, 2 * _FALLEN_ANGLE, np.inf])
    action_space = spaces.Discrete(2)
    max_episode_steps = 500

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        state = _uniform(key, [-0.05] * 4, [0.05] * 4)
        return state, state

    def step(self, state: Array, action: Array, key: PRNGKeyArray) -> EnvStep:
        gravity, pole_mass, total_mass, half_length, dt = 9.8, 0.1, 1.1, 0.5, 0.02
        _, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        pole_arm = pole_mass * half_length / total_mass
        push = jnp.where(action == 1, 10.0, -10.0) / total_mass + pole_arm * spin**2 * sin
        spin_rate = (gravity * sin - push * cos) / (half_length * 4 / 3 - pole_arm * cos**2)
        state = state + dt * jnp.stack([speed, push - pole_arm * spin_rate * cos, spin, spin_rate])
        has_failed = (jnp.abs(state[0]) > self._TRACK_END) | (jnp.abs(state[2]) > self._FALLEN_ANGLE)
        return EnvStep(state, state, 1.0, has_failed)


class Acrobot(CompiledEnv):
    """State: the angles of the shoulder and the elbow, then their spins."""

    _MAX_SPINS = np.array([4 * math.pi, 9 * math.pi], np.float32)
    observation_space = _box([1, 1, 1, 1, *_MAX_SPINS])
    action_space = spaces.Discrete(3)
    max_episode_steps = 500

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        state = _uniform(key, [-0.1] * 4, [0.1] * 4)
        return state, self._observe(state)

    def step(self, state: Array, action: Array, key: PRNGKeyArray) -> EnvStep:
        # One Runge-Kutta step. As a loop its stages stay apart; fused, each recomputes those before it.
        def stage(rate: Array, lead: Array) -> tuple[Array, Array]:
            rate = self._rate(state + lead * rate, action - 1.0)
            return rate, rate

        dt = 0.2
        _, rates = jax.lax.scan(stage, jnp.zeros_like(state), jnp.array([0, dt / 2, dt / 2, dt], jnp.float32))
        moved = state + dt / 6 * (rates[0] + 2 * rates[1] + 2 * rates[2] + rates[3])
        state = jnp.concatenate([_wrap_angle(moved[:2]), jnp.clip(moved[2:], -self._MAX_SPINS, self._MAX_SPINS)])
        is_high_enough = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return EnvStep(state, self._observe(state), is_high_enough - 1.0, is_high_enough)

    @staticmethod
    def _rate(state: Array, torque: Array) -> Array:
        """Solves M(q) q'' = forces for two links of unit mass, length and inertia, weighted mid-way."""
        shoulder, elbow, shoulder_spin, elbow_spin = state
        gravity, bend, twist = 9.8, jnp.cos(elbow), jnp.sin(elbow) / 2
        m11, m12, m22 = 3.5 + bend, 1.25 + bend / 2, 1.25
        forearm_weight = gravity / 2 * jnp.sin(shoulder + elbow)
        upper_weight = 1.5 * gravity * jnp.sin(shoulder)
        on_shoulder = twist * elbow_spin * (elbow_spin + 2 * shoulder_spin) - upper_weight - forearm_weight
        on_elbow = torque - twist * shoulder_spin**2 - forearm_weight
        determinant = m11 * m22 - m12**2
        shoulder_rate = (m22 * on_shoulder - m12 * on_elbow) / determinant
        elbow_rate = (m11 * on_elbow - m12 * on_shoulder) / determinant
        return jnp.stack([shoulder_spin, elbow_spin, shoulder_rate, elbow_rate])

    @staticmethod
    def _observe(state: Array) -> Array:
        cos, sin = jnp.cos(state[:2]), jnp.sin(state[:2])
        return jnp.stack([cos[0], sin[0], cos[1], sin[1], state[2], state[3]])


class _Valley(CompiledEnv):
    """State: the car's position and speed."""

    _WALL, _EDGE, _MAX_SPEED = -1.2, 0.6, 0.07
    observation_space = _box([_EDGE, _MAX_SPEED], low=[_WALL, -_MAX_SPEED])

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        state = _uniform(key, [-0.6, 0], [-0.4, 0])
        return state, state

    def _drive(self, state: Array, push: Array, flag: float) -> tuple[Array, Array]:
        speed = jnp.clip(state[1] + push - 0.0025 * jnp.cos(3 * state[0]), -self._MAX_SPEED, self._MAX_SPEED)
        position = jnp.clip(state[0] + speed, self._WALL, self._EDGE)
        speed = jnp.where(position <= self._WALL, jnp.maximum(speed, 0), speed)
        return jnp.stack([position, speed]), (position >= flag) & (speed >= 0)


class MountainCar(_Valley):
    action_space = spaces.Discrete(3)
    max_episode_steps = 200

    def step(self, state: Array, action: Array, key: PRNGKeyArray) -> EnvStep:
        state, has_arrived = self._drive(state, 0.001 * (action - 1), flag=0.5)
        return EnvStep(state, state, -1.0, has_arrived)


class MountainCarContinuous(_Valley):
    action_space = _box([1])
    max_episode_steps = 999

    def step(self, state: Array, action: Array, key: PRNGKeyArray) -> EnvStep:
        state, has_arrived = self._drive(state, 0.0015 * jnp.clip(action[0], -1, 1), flag=0.45)
        return EnvStep(state, state, 100.0 * has_arrived - 0.1 * action[0] ** 2, has_arrived)


class Pendulum(CompiledEnv):
    """State: the angle from upright, and the spin."""

    _MAX_SPIN, _MAX_TORQUE = 8.0, 2.0
    observation_space = _box([1, 1, _MAX_SPIN])
    action_space = _box([_MAX_TORQUE])
    max_episode_steps = 200

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        state = _uniform(key, [-math.pi, -1], [math.pi, 1])
        return state, self._observe(state)

    def step(self, state: Array, action: Array, key: PRNGKeyArray) -> EnvStep:
        gravity, dt = 10.0, 0.05
        angle, spin = state
        torque = jnp.clip(action[0], -self._MAX_TORQUE, self._MAX_TORQUE)
        cost = _wrap_angle(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = jnp.clip(spin + dt * (1.5 * gravity * jnp.sin(angle) + 3 * torque), -self._MAX_SPIN, self._MAX_SPIN)
        state = jnp.stack([angle + dt * spin, spin])
        return EnvStep(state, self._observe(state), -cost, False)

    @staticmethod
    def _observe(state: Array) -> Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])

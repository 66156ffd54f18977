"""Host environments that are stepped together, and the plainest such group: a list in this process."""

import abc
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.rl import masks
from traxel.rl.batches import action_at, stack_observations, to_space_type
from traxel.rl.envs import calls
from traxel.rl.envs.calls import Call, CallLog, Outcome
from traxel.rl.envs.host import infos, mask_reading, resume_state, wrappers
from traxel.rl.envs.host.old_api import OldApiAdapter, as_gymnasium
from traxel.rl.envs.host.resume_state import ResumeState
from traxel.rl.envs.host.step_results import as_outcomes
from traxel.rl.envs.host.wrappers import Statistics
from traxel.rl.envs.reading import FROM_INFO, FROM_METHOD, FROM_OBSERVATION, SUCCESS, Reading
from traxel.rl.spaces import ARRAY_SPACES, Space

Mask = npt.NDArray[np.bool_]
Seeds = npt.NDArray[np.int64]

WHOLE_GROUP = -1
"""In place of an environment's index, for the statistics of a wrapper around all of them."""

# A ready-made environment outlives its trainer, and the next must not tell it the same things again.
_CALLED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class GroupStep(NamedTuple):
    """One step of every environment.

    Attributes:
      observation: What the actions led to; at an episode's end, the final observation.
      is_reset: Marks environments that ignored their action and began an episode. None if none did.
      lost_life: Marks those whose `info["lives"]` fell. None if the environments have no lives.
      extras: The value for each key of `log_info`, or NaN where there was none.
    """

    observation: Any
    reward: npt.NDArray[np.float64]
    terminated: Mask
    truncated: Mask
    is_reset: Mask | None = None
    lost_life: Mask | None = None
    extras: Any = ()


class EnvGroup(abc.ABC):
    """After an episode ends, the caller resets that environment before it steps again.

    Attributes:
      observation_space: That of what the group gives: with `action_masks`, each observation beside its mask.
      resets_itself: The group cannot be told when, or with which seed, to reset one environment.
      has_reset_steps: Each reset of its own takes a step, which is no transition.
    """

    n_envs: int
    observation_space: Space
    action_space: Space
    reading: Reading
    resets_itself = False
    has_reset_steps = False

    @property
    def identities(self) -> frozenset[int]:
        """Tell whether two groups step the very same object."""
        return frozenset()

    @abc.abstractmethod
    def reset(self, mask: Mask, seeds: Seeds) -> Any:
        """Resets where `mask` is true, each with its entry of `seeds`. Returns only those observations."""

    @abc.abstractmethod
    def step(self, actions: Any) -> GroupStep:
        """Takes a batch of actions: an array, or for a Dict or Tuple space a pytree of them."""

    @abc.abstractmethod
    def successes(self, indices: Iterable[int]) -> list[float]:
        """Returns these environments' `info["is_success"]` of the latest step, or NaN where there was none."""

    @abc.abstractmethod
    def info_keys(self) -> set[str]:
        """Returns those of the latest step's infos."""

    @abc.abstractmethod
    def offered_mask(self) -> str | None:
        """Says where the environments, which have been reset, give an action mask."""

    @abc.abstractmethod
    def time_limit(self) -> int | None:
        """Returns a length that no episode passes, if the environments declare one."""

    @abc.abstractmethod
    def get_statistics(self) -> dict[int, Statistics]:
        """Returns those of the normalizing wrappers, by the index of each environment that has any."""

    @abc.abstractmethod
    def set_statistics(self, statistics: Mapping[int, Statistics]) -> None: ...

    @contextlib.contextmanager
    def normalizing_by(self, statistics: Statistics) -> Iterator[None]:
        """In the block, every environment's wrappers hold these statistics, and do not update them."""
        own = self.get_statistics()
        self.set_statistics(dict.fromkeys(own, wrappers.frozen(statistics)))
        try:
            yield
        finally:
            self.set_statistics(own)

    @abc.abstractmethod
    def call(self, call: Call) -> list[Outcome]:
        """Reaches every environment, whatever happens in the others."""

    @abc.abstractmethod
    def repeat_calls(self, batch: list[Call]) -> None:
        """Tells every environment what an earlier one was told. Each has been reset at least once."""

    @abc.abstractmethod
    def was_called(self) -> bool:
        """Whether a call, of any trainer's, may have changed the environments since they were made."""

    @abc.abstractmethod
    def remake(self) -> bool:
        """Replaces every environment by a new one. Returns False, and keeps them, if none can be made."""

    @abc.abstractmethod
    def has_resume_states(self) -> bool: ...

    @abc.abstractmethod
    def get_resume_states(self) -> dict[int, ResumeState]:
        """Returns them by the index of each environment."""

    @abc.abstractmethod
    def set_resume_states(self, states: Mapping[int, ResumeState]) -> bool:
        """Returns whether they fit. Each environment has been reset."""

    @abc.abstractmethod
    def close(self) -> None:
        """Closes the environments that Traxel made. One that the user passed in stays open."""


class LocalEnvs(EnvGroup):
    """Steps environments one after another.

    Args:
      envs: The environments, in either API.
      factory: Made them, and then `close` closes them. None for those that the user passed in.
      should_renew: Whether each episode gets a new environment.
      reading: What else to read from them.
    """

    def __init__(
        self, envs: Sequence[Any], factory: Callable[[], Any] | None, should_renew: bool, reading: Reading
    ) -> None:
        self._envs = [as_gymnasium(env) for env in envs]
        self.factory, self.should_renew, self.reading = factory, should_renew, reading
        self._calls_for_renewal = CallLog()
        self._lives: dict[int, Any] = {}
        self.n_envs = len(envs)
        check_distinct(envs)
        own_space, self.action_space = self._envs[0].observation_space, self._envs[0].action_space
        self.observation_space = reading.observation_space(own_space, self.action_space)
        self._unmasked_space = masks.unmasked_space(self.observation_space)
        self._mask_source = mask_reading.source_of(own_space, mask_reading.method_of(self.first) is not None)
        self._has_given_mask = False
        self._latest_infos: Sequence[Any] = ()
        self._are_actions_rows = isinstance(self.action_space, gymnasium.spaces.Discrete) or (
            isinstance(self.action_space, ARRAY_SPACES) and bool(self.action_space.shape)
        )

    @property
    def identities(self) -> frozenset[int]:
        return identities_of(self._envs)

    @property
    def first(self) -> Any:
        """The first environment, as the user's code made it."""
        return _as_made(self._envs[0])

    def reset(self, mask: Mask, seeds: Seeds) -> Any:
        indices, observations, each_info = np.flatnonzero(mask).tolist(), [], []
        for index in indices:
            if self.should_renew:
                self._renew(index, int(seeds[index]))
            observation, info = self._envs[index].reset(seed=int(seeds[index]))
            observations.append(observation)
            each_info.append(info)
            if isinstance(info, dict):
                self._has_given_mask |= masks.KEY in info
                if "lives" in info:
                    self._lives[index] = info["lives"]
        batch = stack_observations(self._unmasked_space, observations)
        if not self.reading.action_masks:
            return batch
        never = np.zeros(len(indices), bool)
        return masks.join(batch, self._masks(indices, observations, each_info, never, never))

    def step(self, actions: Any) -> GroupStep:
        batch = to_space_type(self.action_space, actions)
        each = batch if self._are_actions_rows else [action_at(self.action_space, batch, i) for i in range(self.n_envs)]
        results = [env.step(action) for env, action in zip(self._envs, each, strict=True)]
        observations, rewards, terminated, truncated, each_info = zip(*results, strict=True)
        seen = stack_observations(self._unmasked_space, observations)
        reward, ends, cuts = as_outcomes(rewards, terminated, truncated, self.n_envs)
        if self.reading.action_masks:
            seen = masks.join(seen, self._masks(range(self.n_envs), observations, each_info, ends, cuts))
        self._latest_infos = each_info
        extras = self._extras(each_info) if self.reading.log_info else ()
        return GroupStep(seen, reward, ends, cuts, None, self._lost_lives(each_info) if self._lives else None, extras)

    def successes(self, indices: Iterable[int]) -> list[float]:
        return infos.as_successes(infos.value_in(self._latest_infos[index], SUCCESS) for index in indices)

    def info_keys(self) -> set[str]:
        return infos.keys_in(self._latest_infos)

    def offered_mask(self) -> str | None:
        return self._mask_source if self._mask_source != FROM_INFO or self._has_given_mask else None

    def time_limit(self) -> int | None:
        return wrappers.time_limit_of(self.first)

    def get_statistics(self) -> dict[int, Statistics]:
        return {index: found for index, env in enumerate(self._envs) if (found := wrappers.read_statistics(env))}

    def set_statistics(self, statistics: Mapping[int, Statistics]) -> None:
        for index, env in enumerate(self._envs):
            if index in statistics:
                wrappers.write_statistics(env, statistics[index])

    def call(self, call: Call) -> list[Outcome]:
        outcomes = [calls.make_call(wrappers.layers_of(_as_made(env)), call) for env in self._envs]
        if logged := calls.to_log(call, outcomes):
            self._note([logged])
        return outcomes

    def repeat_calls(self, batch: list[Call]) -> None:
        self._note(batch)
        for env in self._envs:
            calls.repeat_calls(wrappers.layers_of(_as_made(env)), batch)

    def was_called(self) -> bool:
        return bool(self._calls_for_renewal) or was_called(self.first)

    def remake(self) -> bool:
        if self.factory is None:
            return False
        for index, old in enumerate(self._envs):
            old.close()
            self._envs[index] = as_gymnasium(self.factory())
            if _innermost(self._envs[index]) is _innermost(old):
                return False
        self._calls_for_renewal, self._lives = CallLog(), {}
        return True

    def has_resume_states(self) -> bool:
        return resume_state.is_offered(self.first)

    def get_resume_states(self) -> dict[int, ResumeState]:
        states = (resume_state.read(_as_made(env)) for env in self._envs)
        return {index: state._replace(lives=self._lives.get(index)) for index, state in enumerate(states)}

    def set_resume_states(self, states: Mapping[int, ResumeState]) -> bool:
        self._lives = {index: state.lives for index, state in states.items() if state.lives is not None}
        return all(resume_state.write(_as_made(env), states[index]) for index, env in enumerate(self._envs))

    def _masks(
        self, indices: Sequence[int], observations: Sequence[Any], each_info: Sequence[Any], ends: Mask, cuts: Mask
    ) -> Any:
        if self._mask_source == FROM_METHOD:
            # A terminal state may have no mask to ask for.
            methods = (mask_reading.method_of(_as_made(self._envs[index])) for index in indices)
            given = [
                method() if method and not has_ended else None for method, has_ended in zip(methods, ends, strict=True)
            ]
        else:
            holders = observations if self._mask_source == FROM_OBSERVATION else each_info
            given = [infos.value_in(holder, masks.KEY) for holder in holders]
        return mask_reading.stack_masks(self.action_space, given, ends, cuts)

    def _extras(self, each_info: Sequence[Any]) -> dict[str, Any]:
        return {key: infos.as_numbers(key, infos.of_each(each_info, key, self.n_envs)) for key in self.reading.log_info}

    def _note(self, batch: list[Call]) -> None:
        note_called(self.first)
        if self.should_renew:
            for call in batch:
                self._calls_for_renewal.append(call)

    def _renew(self, index: int, seed: int) -> None:
        assert self.factory is not None
        statistics = wrappers.read_statistics(self._envs[index])
        self._envs[index].close()
        env = self._envs[index] = as_gymnasium(self.factory())
        if self._calls_for_renewal:
            env.reset(seed=seed)  # The calls were made on an environment in play, and may need one.
            for batch in self._calls_for_renewal.batches():
                calls.repeat_calls(wrappers.layers_of(_as_made(env)), batch)
        wrappers.write_statistics(env, statistics)

    def _lost_lives(self, infos: Sequence[Any]) -> Mask:
        before = self._lives
        self._lives = {
            index: infos[index].get("lives", lives) if isinstance(infos[index], dict) else lives
            for index, lives in before.items()
        }
        return np.array([self._lives.get(index, 0) < before.get(index, 0) for index in range(self.n_envs)])

    def close(self) -> None:
        if self.factory is not None:
            for env in self._envs:
                env.close()


def note_called(env: Any) -> None:
    with contextlib.suppress(TypeError):  # A class with __slots__ may allow no weak reference.
        _CALLED[id(_innermost(env))] = _innermost(env)


def was_called(env: Any) -> bool:
    return id(_innermost(env)) in _CALLED


def _as_made(env: Any) -> Any:
    return env.env if isinstance(env, OldApiAdapter) else env


def _innermost(env: Any) -> Any:
    env = _as_made(env)
    return getattr(env, "unwrapped", env)


def identities_of(envs: Sequence[Any]) -> frozenset[int]:
    return frozenset(id(_innermost(env)) for env in envs)


def check_distinct(envs: Sequence[Any]) -> None:
    """Refuses a group in which one environment would be stepped as several."""
    if len(identities_of(envs)) < len(envs):
        raise UsageError("The environment's factory returns one object again and again. It must make a new one.")

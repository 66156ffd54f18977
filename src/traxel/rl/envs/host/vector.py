"""A ready-made Gymnasium vector environment as a group, in any autoreset mode."""

import contextlib
import copy
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from traxel.errors import UsageError
from traxel.rl import masks
from traxel.rl.batches import copy_observations, replace_rows, stack_observations, to_space_type
from traxel.rl.envs import calls
from traxel.rl.envs.calls import Call, Outcome
from traxel.rl.envs.host import infos, mask_reading, resume_state, step_results, wrappers
from traxel.rl.envs.host.atari import AleGames
from traxel.rl.envs.host.group import (
    WHOLE_GROUP,
    EnvGroup,
    GroupStep,
    Mask,
    Seeds,
    check_distinct,
    identities_of,
    note_called,
    was_called,
)
from traxel.rl.envs.host.resume_state import ResumeState
from traxel.rl.envs.host.vector_calls import VectorCaller
from traxel.rl.envs.host.wrappers import Statistics
from traxel.rl.envs.reading import FROM_INFO, FROM_METHOD, FROM_OBSERVATION, SUCCESS, Reading
from traxel.rl.spaces import map_space

_MOST_PROBING_STEPS = 16
_DISABLE_AUTORESET = "Make it with autoreset_mode=AutoresetMode.DISABLED, and Traxel resets it."


class VectorEnvs(EnvGroup):
    """Takes over the resets where the environment allows it, and otherwise follows its own.

    Gymnasium's Sync and Async environments obey a reset mask in every mode. Others, and wrappers around
    them, promise that only with autoreset disabled.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], factory: Callable[[], Any] | None, reading: Reading) -> None:
        self.env, self._factory, self._caller = env, factory, VectorCaller(env)
        self._inner: Any = env.unwrapped
        self.n_envs = env.num_envs
        check_distinct(getattr(self._inner, "envs", []))
        own_space = env.single_observation_space
        self.action_space, self.reading = env.single_action_space, reading
        self.observation_space = reading.observation_space(own_space, self.action_space)
        self._unmasked_space = masks.unmasked_space(self.observation_space)
        # `metadata` may belong to the class, and then tells the mode of whichever instance was made last.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(self._inner, "autoreset_mode", declared))
        self._takes_seed_list = isinstance(self._inner, SyncVectorEnv | AsyncVectorEnv | AleGames)
        is_bare = isinstance(env, SyncVectorEnv | AsyncVectorEnv)
        self.resets_itself = not is_bare and self._mode is not AutoresetMode.DISABLED
        self.has_reset_steps = self.resets_itself and self._mode is AutoresetMode.NEXT_STEP
        self._latest: Any = None
        self._latest_info: Any = None
        self._lives: Any = None
        self._was_reset_in_step = np.zeros(self.n_envs, bool)
        self._about_to_reset: Mask | None = None
        self._remote_attributes: list[str] = []
        if isinstance(self._inner, AsyncVectorEnv):
            _check_async(self._inner, reading.action_masks)
            names = (*wrappers.STATISTICS_ATTRIBUTES, *wrappers.LIMIT_ATTRIBUTES)
            self._remote_attributes = [name for name in names if all(self._inner.call("has_wrapper_attr", name))]
        self._mask_source, self._has_given_mask = (
            mask_reading.source_of(own_space, self._has_mask_method()),
            False,
        )
        self._asks_for_masks = reading.action_masks and self._mask_source == FROM_METHOD
        if self._asks_for_masks and self._mode is AutoresetMode.SAME_STEP and isinstance(self._inner, AsyncVectorEnv):
            raise UsageError(
                f"An AsyncVectorEnv whose mode is SAME_STEP resets before {masks.METHOD}() can give the mask of an "
                f"episode's final observation. {_DISABLE_AUTORESET}"
            )

    @property
    def identities(self) -> frozenset[int]:
        return identities_of(getattr(self._inner, "envs", [self.env]))

    def single_env(self, resources: contextlib.ExitStack) -> Any:
        """Returns an object of this process with an environment's own methods. `resources` closes one that it makes."""
        if isinstance(self._inner, AsyncVectorEnv):
            return resources.enter_context(contextlib.closing(self._inner.env_fns[0]()))
        return self._inner.envs[0] if isinstance(self._inner, SyncVectorEnv) else self.env

    def reset(self, mask: Mask, seeds: Seeds) -> Any:
        seed: Any = seeds.tolist() if self._takes_seed_list else int(seeds[mask][0])
        if mask.all():
            observation, info = self.env.reset(seed=seed)
            self._has_given_mask = any(each is not None for each in infos.of_each(info, masks.KEY, self.n_envs))
            self._latest, self._about_to_reset = self._observe(observation, info, ~mask, ~mask), None
            self._lives = info["lives"].copy() if isinstance(self._inner, AleGames) else None
        elif not self.resets_itself:
            observation, info = self.env.reset(seed=seed, options={"reset_mask": mask.copy()})
            self._latest = self._observe(observation, info, ~mask, ~mask)
            self._lost_lives(info)
        elif self.has_reset_steps:
            self._about_to_reset = mask
        return map_space(lambda _, leaf: leaf[mask], self.observation_space, self._latest)

    def step(self, actions: Any) -> GroupStep:
        step = self._step_with_floats if self.reading.log_info else self._step
        observation, reward, terminated, truncated, info = step(to_space_type(self.action_space, actions))
        reward, terminated, truncated = step_results.as_outcomes(reward, terminated, truncated, self.n_envs)
        if self._mode is AutoresetMode.SAME_STEP:
            never, done = np.zeros(self.n_envs, bool), terminated | truncated
            self._latest = observation = self._observe(observation, info, never, never)
            self._was_reset_in_step = done
            if done.any():
                rows = self._final_rows(info, terminated, truncated)
                observation = replace_rows(self.observation_space, observation, done, rows)
        else:
            self._latest = observation = self._observe(observation, info, terminated, truncated)
        is_reset, self._about_to_reset = self._about_to_reset, None
        self._latest_info = info
        extras = self._extras(is_reset) if self.reading.log_info else ()
        return GroupStep(observation, reward, terminated, truncated, is_reset, self._lost_lives(info), extras)

    def successes(self, indices: Iterable[int]) -> list[float]:
        return infos.as_successes(map(self._latest_values(SUCCESS).__getitem__, indices))

    def info_keys(self) -> set[str]:
        return infos.keys_in(self._latest_info)

    def offered_mask(self) -> str | None:
        return self._mask_source if self._mask_source != FROM_INFO or self._has_given_mask else None

    def time_limit(self) -> int | None:
        limits = [wrappers.time_limit_of(env) or 0 for env in self._members(wrappers.LIMIT_ATTRIBUTES)]
        return wrappers.time_limit_of(self.env) or (max(limits) if limits and all(limits) else None)

    def get_statistics(self) -> dict[int, Statistics]:
        holders = [*enumerate(self._members(wrappers.STATISTICS_ATTRIBUTES)), (WHOLE_GROUP, self.env)]
        return {index: found for index, env in holders if (found := wrappers.read_statistics(env))}

    def set_statistics(self, statistics: Mapping[int, Statistics]) -> None:
        members = self._members(wrappers.STATISTICS_ATTRIBUTES)
        for index, env in [*enumerate(members), (WHOLE_GROUP, self.env)]:
            wrappers.write_statistics(env, statistics.get(index, {}))
        for name in wrappers.STATISTICS_ATTRIBUTES:
            if name in self._remote_attributes:
                self._inner.set_attr(name, [getattr(member, name) for member in members])

    def call(self, call: Call) -> list[Outcome]:
        outcomes = self._caller.call(call)
        if calls.to_log(call, outcomes):
            note_called(self.env)
        return outcomes

    def repeat_calls(self, batch: list[Call]) -> None:
        note_called(self.env)
        self._caller.repeat_calls(batch)

    def was_called(self) -> bool:
        return was_called(self.env)

    def remake(self) -> bool:
        if self._factory is None or (new := self._factory()).unwrapped is self._inner:
            return False
        self.env.close()
        self.env, self._inner, self._caller = new, new.unwrapped, VectorCaller(new)
        return True

    def has_resume_states(self) -> bool:
        if isinstance(self._inner, AsyncVectorEnv) and any(self._inner.call("has_wrapper_attr", resume_state.GETTER)):
            return True
        return any(map(resume_state.is_offered, self._holders().values()))

    def get_resume_states(self) -> dict[int, ResumeState]:
        if isinstance(self._inner, AsyncVectorEnv):
            raise UsageError(
                f"An AsyncVectorEnv cannot hand each environment its own state, so {resume_state.GETTER} would be "
                "ignored. Pass a function that makes one environment, with n_workers."
            )
        states = {index: resume_state.read(env) for index, env in self._holders().items()}
        if WHOLE_GROUP in states or self.env is self._inner:
            return states
        return {index: state._replace(gap=type(self.env).__name__) for index, state in states.items()}

    def set_resume_states(self, states: Mapping[int, ResumeState]) -> bool:
        holders = self._holders()
        return holders.keys() == states.keys() and all(resume_state.write(holders[i], states[i]) for i in states)

    def _holders(self) -> dict[int, Any]:
        """Returns what may offer its state: the single environments, or one that is a vector by itself."""
        members = dict(enumerate(self._inner.envs)) if isinstance(self._inner, SyncVectorEnv) else {}
        return members if members and not resume_state.is_offered(self.env) else members | {WHOLE_GROUP: self.env}

    def close(self) -> None:
        if self._factory is not None:
            self.env.close()

    def _step(self, actions: Any) -> Any:
        is_sync = isinstance(self._inner, SyncVectorEnv)
        try:
            if is_sync and self._mode is AutoresetMode.SAME_STEP:
                with _copying_final_observations(self._inner, self._asks_for_masks):
                    result = self.env.step(actions)
            else:
                result = self.env.step(actions)
        except Exception as error:
            if is_sync:  # An Async one raises its environments' own errors as if they were Gymnasium's.
                step_results.refuse_if_unreadable(error)
            raise
        step_results.check_vector_result(result)
        return result

    def _lost_lives(self, info: Any) -> Mask | None:
        if (before := self._lives) is None:
            return None
        self._lives = info["lives"].copy()
        return np.less(self._lives, before)

    def _step_with_floats(self, actions: Any) -> Any:
        with infos.merging_as_floats(self._inner, self.reading.log_info):
            return self._step(actions)

    def _latest_values(self, key: str) -> list[Any]:
        """Where the latest step has also reset an environment, the rest of the info is the new episode's."""
        values = infos.of_each(self._latest_info, key, self.n_envs)
        if self._was_reset_in_step.any() and (finals := infos.final_of_each(self._latest_info, key, self.n_envs)):
            for index in np.flatnonzero(self._was_reset_in_step):
                values[index] = finals[index]
        return values

    def _extras(self, is_reset: Mask | None) -> dict[str, Any]:
        extras = {}
        for key in self.reading.log_info:
            values = self._latest_values(key)
            for index in () if is_reset is None else np.flatnonzero(is_reset):
                values[index] = None
            extras[key] = infos.as_numbers(key, values)
        return extras

    def _members(self, names: Sequence[str]) -> list[Any]:
        """Returns the single environments; for those in other processes, copies of these attributes."""
        if isinstance(self._inner, AsyncVectorEnv):
            columns = {name: self._inner.get_attr(name) for name in names if name in self._remote_attributes}
            return [types.SimpleNamespace(**{name: x[i] for name, x in columns.items()}) for i in range(self.n_envs)]
        return self._inner.envs if isinstance(self._inner, SyncVectorEnv) else []

    def _observe(self, observations: Any, info: Any, needs_no_mask: Mask, may_lack_mask: Mask) -> Any:
        """Returns a copy of what a reset or a step has given."""
        batch = copy_observations(self._unmasked_space, observations, self.n_envs)
        if not self.reading.action_masks:
            return batch
        if self._mask_source == FROM_OBSERVATION:
            given = infos.of_each(observations, masks.KEY, self.n_envs)
        else:
            given = (
                self._ask_for_masks(needs_no_mask)
                if self._asks_for_masks
                else infos.of_each(info, masks.KEY, self.n_envs)
            )
        return masks.join(batch, mask_reading.stack_masks(self.action_space, given, needs_no_mask, may_lack_mask))

    def _final_rows(self, info: Any, terminated: Mask, truncated: Mask) -> Any:
        done = terminated | truncated
        observations = _final_observations(info, done)
        batch = stack_observations(self._unmasked_space, observations)
        if not self.reading.action_masks:
            return batch
        if self._mask_source == FROM_OBSERVATION:
            given = [infos.value_in(observation, masks.KEY) for observation in observations]
        else:
            of_all = infos.final_of_each(info, masks.KEY, self.n_envs) or [None] * self.n_envs
            given = list(itertools.compress(of_all, done))
        return masks.join(batch, mask_reading.stack_masks(self.action_space, given, terminated[done], truncated[done]))

    def _has_mask_method(self) -> bool:
        if isinstance(self._inner, AsyncVectorEnv) and all(self._inner.call("has_wrapper_attr", masks.METHOD)):
            return True
        return any(map(mask_reading.method_of, [self.env, *getattr(self._inner, "envs", [])[:1]]))

    def _ask_for_masks(self, needs_no_mask: Mask) -> list[Any]:
        if of_all := mask_reading.method_of(self.env):
            return infos.of_each({masks.KEY: of_all()}, masks.KEY, self.n_envs)
        if isinstance(self._inner, AsyncVectorEnv):
            return list(self._inner.call(masks.METHOD))
        methods = zip(map(mask_reading.method_of, self._inner.envs), needs_no_mask, strict=True)
        return [method() if method and not is_skipped else None for method, is_skipped in methods]


def _final_observations(info: Any, done: Mask) -> list[Any]:
    """`DictInfoToList` makes the info a list."""
    try:
        return [info[i]["final_obs"] if isinstance(info, list) else info["final_obs"][i] for i in np.flatnonzero(done)]
    except (LookupError, TypeError):
        raise UsageError(
            "A vector environment whose autoreset mode is SAME_STEP must give each ended episode's last observation "
            "in info['final_obs']. Add it, or declare the true mode in metadata['autoreset_mode']."
        ) from None


class _CopiesFinalObservation:
    def __init__(self, env: Any, asks_for_mask: bool) -> None:
        self._env, self._asks_for_mask = env, asks_for_mask

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: Any) -> Any:
        observation, reward, *flags, info = step_results.in_new_api(self._env.step(action))
        terminated, truncated = step_results.as_flags("terminated or truncated flag", flags, 2)
        if self._asks_for_mask and truncated and not terminated and (method := mask_reading.method_of(self._env)):
            info = {**info, masks.KEY: np.array(masks.in_one_row(self._env.action_space, method()))}
        return copy.deepcopy(observation) if terminated or truncated else observation, reward, *flags, info


@contextlib.contextmanager
def _copying_final_observations(env: Any, asks_for_masks: bool) -> Iterator[None]:
    """Gymnasium keeps the final observation itself, which the reset overwrites if the environment reuses its array."""
    own, env.envs = env.envs, [_CopiesFinalObservation(each, asks_for_masks) for each in env.envs]
    try:
        yield
    finally:
        env.envs = own


def _check_async(env: Any, has_masks: bool) -> None:
    """What Gymnasium's workers get wrong cannot be put right from outside."""
    if env.autoreset_mode is AutoresetMode.NEXT_STEP and not env.shared_memory:
        raise UsageError(
            "An AsyncVectorEnv with shared_memory=False takes a reset for a step after each reset that it is "
            f"asked for, if its mode is NEXT_STEP. {_DISABLE_AUTORESET}"
        )
    if env.autoreset_mode is AutoresetMode.SAME_STEP and _reset_overwrites_observation(env.env_fns[0](), has_masks):
        raise UsageError(
            "The environment reuses its observation's array, so an AsyncVectorEnv whose mode is SAME_STEP loses "
            f"each episode's final observation. {_DISABLE_AUTORESET}"
        )


def _reset_overwrites_observation(env: Any, has_masks: bool) -> bool:
    with contextlib.closing(env):
        observation, info = env.reset(seed=0)
        first, actions = copy.deepcopy(observation), copy.deepcopy(env.action_space)
        actions.seed(0)
        for _ in range(_MOST_PROBING_STEPS):
            action = actions.sample()
            if has_masks:
                action = mask_reading.made_allowed(env, observation, info, action)
            observation, _, terminated, truncated, info = step_results.in_new_api(env.step(action))
            if terminated or truncated or not data_equivalence(observation, first, exact=True):
                break
        kept = copy.deepcopy(observation)
        env.reset(seed=0)
        return not data_equivalence(observation, kept, exact=True)

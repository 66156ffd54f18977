"""Runs environments written for the old Gym API, or for neither library, as Gymnasium ones."""

import inspect
from typing import Any

import gymnasium

from traxel.errors import UsageError, summarize
from traxel.rl.envs.host.step_results import in_new_api, refuse_if_unreadable
from traxel.rl.spaces import build_space, describe_space


def as_gymnasium(env: Any) -> gymnasium.Env[Any, Any]:
    """Gymnasium's own classes are known to use today's API. Anything else might use either."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    is_known = all(type(layer).__module__.startswith("gymnasium.") for layer in layers)
    return env if is_known else OldApiAdapter(env)


class OldApiAdapter(gymnasium.Env[Any, Any]):
    """Accepts `seed()` for `reset(seed=)`, a bare observation from `reset`, and four results from `step`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = (
            space if isinstance(space, gymnasium.Space) else build_space(describe_space(space))
            for space in (env.observation_space, env.action_space)
        )
        parameters = inspect.signature(env.reset).parameters
        # Old wrappers pass any keyword on, to a `reset` that takes none.
        has_old_seed = hasattr(env, "seed") and callable(env.seed)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self._reset_takes_seed = "seed" in parameters or (takes_any and not has_old_seed)
        self._has_old_seed = has_old_seed

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        if self._reset_takes_seed:
            try:
                result = self.env.reset(seed=seed)
            except TypeError as error:
                _refuse_if_hidden(error, "reset() got an unexpected keyword argument")
                raise
        else:
            if self._has_old_seed:
                self.env.seed(seed)
            result = self.env.reset()
        return result if self._has_info(result) else (result, {})

    def step(self, action: Any) -> Any:
        try:
            result = self.env.step(action)
        except Exception as error:
            _refuse_if_hidden(error, "(expected 5, got 4)")
            refuse_if_unreadable(error)
            raise
        return result if type(result) is tuple and len(result) == 5 else in_new_api(result)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        # A Tuple observation may end in a Dict, and then looks like (observation, info).
        return not (isinstance(self.observation_space, gymnasium.spaces.Tuple) and result in self.observation_space)


def _refuse_if_hidden(error: Exception, sign: str) -> None:
    if sign in str(error):
        raise UsageError(
            f"The environment uses the old Gym API inside wrappers that need the new one ({summarize(error)}). "
            "Pass its class or a factory in place of the id, unwrapped, and Traxel's old-API adapter runs it."
        ) from error

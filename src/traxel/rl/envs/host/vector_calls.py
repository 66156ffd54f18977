"""Calls the environments inside a Gymnasium vector environment."""

import contextlib
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from traxel.errors import RunError, UsageError, summarize
from traxel.rl.envs import calls
from traxel.rl.envs.calls import Call, Outcome
from traxel.rl.envs.host.wrappers import layers_of
from traxel.secrets import redact_text


class VectorCaller:
    """Goes straight to those of a `SyncVectorEnv`, and through `call` to any others."""

    def __init__(self, env: Any) -> None:
        self._inner = env.unwrapped
        self._members: dict[str, Any] = {}

    def call(self, call: Call) -> list[Outcome]:
        if isinstance(self._inner, SyncVectorEnv):
            return [calls.make_call(layers_of(env), call) for env in self._inner.envs]
        member = self._find(call.name)
        try:
            calls.check_arguments(member, call)
            calls.check_assignment(call, self._find)
        except UsageError as error:
            return [Outcome(error=error)]
        try:
            return [Outcome(answer, callable(member)) for answer in self._send(call)]
        except Exception as error:
            text = f"It, or another of them, raised {redact_text(summarize(error))}."
            if isinstance(self._inner, AsyncVectorEnv):
                text += (
                    " An AsyncVectorEnv ends a worker that raises, so training cannot go on. With n_workers it could."
                )
            return [Outcome(may_have_changed=True, error=RunError(text))]

    def repeat_calls(self, batch: list[Call]) -> None:
        if isinstance(self._inner, SyncVectorEnv):
            for env in self._inner.envs:
                calls.repeat_calls(layers_of(env), batch)
            return
        for call in batch:
            try:
                self._send(call)
            except Exception as error:
                if isinstance(self._inner, AsyncVectorEnv) or not (call.has_failed or call.has_answered):
                    raise calls.cannot_repeat(call.name, error) from error

    def _send(self, call: Call) -> Any:
        call = calls.new_call(call.name, call.args, call.kwargs)
        if isinstance(self._inner, AsyncVectorEnv):  # Its `call` takes no argument named "name".
            self._inner.call_async(call.name, *call.args, **call.kwargs)
            return self._inner.call_wait()
        return self._inner.call(call.name, *call.args, **call.kwargs)

    def _find(self, name: str) -> Any:
        """Returns a stand-in for the method, or None for an attribute."""
        if not hasattr(self._inner, "call"):
            raise UsageError(
                f"call_envs cannot reach the environments of {type(self._inner).__name__}, which has no `call`. "
                "Pass an id or a function that makes one environment."
            )
        if not isinstance(self._inner, AsyncVectorEnv):
            return lambda *args, **kwargs: None
        if name not in self._members:
            # An error would end Gymnasium's workers, so an environment in this process is asked first.
            with contextlib.closing(self._inner.env_fns[0]()) as probe:
                try:
                    member = calls.find(layers_of(probe), name)
                except Exception:
                    if not all(self._inner.call("has_wrapper_attr", name)):
                        raise
                    member = None  # A reset or a step sets it.
            self._members[name] = member if callable(member) else None
        return self._members[name]

"""What `call_envs` has told a group of host environments, and when."""

from traxel.rl.envs import plain_data
from traxel.rl.envs.calls import Call, CallLog
from traxel.rl.envs.host.group import EnvGroup
from traxel.trainer.named_arrays import NamedArrays

_KEY = "calls"


class CallHistory:
    """A call keeps its place among the steps for as long as an episode that it fell into may be replayed.

    Attributes:
      recent: Those calls, each after its age: the number of steps taken since.
    """

    def __init__(self, saved: NamedArrays) -> None:
        blocks, recent = plain_data.from_array(saved[_KEY]) if are_saved(saved) else ((), ())
        self._earlier = CallLog(blocks)
        self.recent = [(age, Call(*call)) for age, call in recent]

    def __bool__(self) -> bool:
        return bool(self.recent or self._earlier)

    def add(self, call: Call) -> None:
        self.recent.append((0, call))

    def advance(self, n_steps: int, max_age: int) -> None:
        self.recent = [(age + n_steps, call) for age, call in self.recent]
        for age, call in self.recent:
            if age > max_age:
                self._earlier.append(call)
        self.recent = [(age, call) for age, call in self.recent if age <= max_age]

    def end_episodes(self) -> None:
        """Notes that every call so far came before the episodes that now begin."""
        self.advance(0, -1)

    def repeat_earlier(self, envs: EnvGroup) -> None:
        for calls in self._earlier.batches():
            envs.repeat_calls(calls)

    def repeat_all(self, envs: EnvGroup) -> None:
        self.repeat_earlier(envs)
        if self.recent:
            envs.repeat_calls([call for _, call in self.recent])

    def state(self) -> NamedArrays:
        recent = [(age, tuple(call)) for age, call in self.recent]
        return {_KEY: plain_data.to_array((self._earlier.blocks(), recent))} if self else {}


def are_saved(saved: NamedArrays) -> bool:
    return _KEY in saved

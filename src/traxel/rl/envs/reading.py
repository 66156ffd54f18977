"""What is read from an environment beside its observations, rewards and endings."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium import spaces

from traxel.errors import UsageError
from traxel.rl import masks
from traxel.rl.spaces import Space
from traxel.settings import checks

FROM_OBSERVATION = f"the observation's key {masks.KEY!r}"
FROM_METHOD = f"the method {masks.METHOD}"
FROM_INFO = f"info[{masks.KEY!r}]"

SUCCESS, SUCCESS_RATE = "is_success", "success_rate"
REDUCTIONS = ("sum", "mean", "last", "max", "min")

LogInfo = Sequence[str] | Mapping[str, str]


def check_log_info(name: str, value: Any) -> LogInfo:
    keys = checks.tuple_of(checks.text)(name, list(value) if isinstance(value, Mapping) else value)
    if len(set(keys)) < len(keys) or {SUCCESS, SUCCESS_RATE} <= set(keys):
        raise UsageError(f"{name} is {value!r}, and two of these would share one tag. Leave one out.")
    if not isinstance(value, Mapping):
        return keys
    return {key: checks.one_of(REDUCTIONS)(f"{name}[{key!r}]", value[key]) for key in keys}


class Reading(NamedTuple):
    """What a run asks for.

    Attributes:
      log_info: For each key of `info`, how its values become one number for an episode.
    """

    action_masks: bool = False
    log_info: Mapping[str, str] = {}

    @classmethod
    def of(cls, action_masks: bool, log_info: LogInfo) -> "Reading":
        """A key alone is summed, as rewards are."""
        if not isinstance(log_info, Mapping):
            log_info = {key: "last" if key == SUCCESS else "sum" for key in log_info}
        return cls(action_masks, log_info)

    @property
    def finds_success(self) -> bool:
        """Whether the `is_success` of each episode's last step is read unasked."""
        return SUCCESS not in self.log_info and SUCCESS_RATE not in self.log_info

    @property
    def reductions(self) -> dict[str, str]:
        """Returns those of all that is read from `info`, in the order of a tally's columns."""
        return {**self.log_info, **({SUCCESS: "last"} if self.finds_success else {})}

    def observation_space(self, own: Space, action_space: Space) -> Space:
        return masks.masked_space(masks.without_key(own), action_space) if self.action_masks else own


def can_be_masked(action_space: Space) -> bool:
    return isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete)

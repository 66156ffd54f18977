"""What is read from an environment beside its observations, rewards and endings."""

from typing import NamedTuple

from gymnasium import spaces

from traxel.rl import masks
from traxel.rl.spaces import Space

FROM_OBSERVATION = f"the observation's key {masks.KEY!r}"
FROM_METHOD = f"the method {masks.METHOD}"
FROM_INFO = f"info[{masks.KEY!r}]"


class Reading(NamedTuple):
    """What a run asks for. The fields are those of `EnvSettings`."""

    action_masks: bool = False

    def observation_space(self, own: Space, action_space: Space) -> Space:
        return masks.masked_space(masks.without_key(own), action_space) if self.action_masks else own


class Offer(NamedTuple):
    """What an environment has been seen to give.

    Attributes:
      mask: Where its action mask is, if it has one.
    """

    mask: str | None

    @classmethod
    def of(cls, action_space: Space, mask: str | None) -> "Offer":
        return cls(mask if isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete) else None)

"""Catch, a small task from images, by the rules of bsuite (Osband et al., 2020)."""

from typing import Any

import gymnasium
import numpy as np
import numpy.typing as npt
from gymnasium import spaces

ENV_ID, ENTRY_POINT = "traxel/Catch-v0", f"{__name__}:CatchEnv"
SIDE, WHITE = 10, 255
_PIXELS_PER_CELL = 16

Frame = npt.NDArray[np.uint8]


class CatchEnv(gymnasium.Env[Frame, Any]):
    """A ball falls from a random column, one row a step. The paddle below goes left (0), stays (1) or goes right (2).

    The episode ends when the ball reaches the last row, with a reward of 1 for a catch and -1 for a miss.

    Attributes:
      state: The ball's row and column, and the paddle's column.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space = spaces.Box(0, WHITE, (SIDE, SIDE, 1), np.uint8)
        self.action_space = spaces.Discrete(3)
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = 0, int(self.np_random.integers(SIDE)), SIDE // 2
        return self._frame(), {}

    def step(self, action: Any) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        row, column, paddle = self.state
        row, paddle = row + 1, min(max(paddle + int(action) - 1, 0), SIDE - 1)
        self.state = row, column, paddle
        has_landed = row == SIDE - 1
        reward = (1.0 if paddle == column else -1.0) if has_landed else 0.0
        return self._frame(), reward, has_landed, False, {}

    def render(self) -> Any:
        return self._frame().repeat(_PIXELS_PER_CELL, axis=0).repeat(_PIXELS_PER_CELL, axis=1).repeat(3, axis=2)

    def _frame(self) -> Frame:
        row, column, paddle = self.state
        frame = np.zeros((SIDE, SIDE, 1), np.uint8)
        frame[row, column] = frame[-1, paddle] = WHITE
        return frame

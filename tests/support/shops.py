"""Small inventory environments, which raise on an action that they do not allow."""

import gymnasium
import numpy as np
from gymnasium import spaces

SHELF = 3
ORDER = spaces.Discrete(SHELF + 1)
TWO_ORDERS = spaces.MultiDiscrete([SHELF + 1, 2], start=[0, 7])
ORDER_AND_PRICES = spaces.Dict(
    [("sale/prices", spaces.Tuple([spaces.Box(1, 5, (2,), np.float64), spaces.MultiBinary(1)])), ("order", ORDER)]
)


class Shop(gymnasium.Env):
    """An order must fit on the shelf. The mask of the last observation allows nothing.

    Args:
      action_space: With `TWO_ORDERS`, the second choice is 7 on even days and 8 on odd ones, and masks are tuples.
      mask_in: 'info', 'observation', or None for a shop that takes any order.
    """

    def __init__(self, action_space=ORDER, mask_in="info"):
        self.action_space, self.mask_in = action_space, mask_in
        own = {"action_mask": spaces.MultiBinary(SHELF + 1)} if mask_in == "observation" else {}
        self.observation_space = spaces.Dict({"stock": ORDER, "day": spaces.Box(0, 9, (1,))} | own)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.day, self.last_day = int(self.np_random.integers(SHELF + 1)), 0, self.np_random.integers(4, 9)
        return self.observe(0.0)

    def step(self, action):
        assert action in self.action_space, f"{action!r} is outside {self.action_space}"
        order = action["order"] if isinstance(action, dict) else np.ravel(action)[0]
        assert not self.mask_in or self.stock + order <= SHELF, f"{order} more do not fit beside {self.stock}"
        assert self.action_space != TWO_ORDERS or action[1] == 7 + self.day % 2
        stock = min(self.stock + int(order), SHELF)
        sold = min(stock, int(self.np_random.integers(3)))
        self.stock, self.day, profit = stock - sold, self.day + 1, float(2 * sold - order)
        observation, info = self.observe(profit)
        is_over = self.day == self.last_day
        return observation, profit, is_over and self.day % 2 == 0, is_over and self.day % 2 == 1, info

    def observe(self, profit):
        observation, info = {"stock": self.stock, "day": np.float32([self.day])}, {"profit": profit}
        mask = np.int8((np.arange(SHELF + 1) <= SHELF - self.stock) & (self.day < self.last_day))
        if self.action_space == TWO_ORDERS:
            mask = mask, np.int8(np.arange(2) == self.day % 2)
        if self.mask_in:
            (info if self.mask_in == "info" else observation)["action_mask"] = mask
        return observation, info


def shop_with_two_orders():
    return Shop(TWO_ORDERS)


def shop_with_prices():
    return Shop(ORDER_AND_PRICES, mask_in=None)

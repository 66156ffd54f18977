"""Wrote these shards, with Dopamine 4.0.9's own buffer. Frame n is all n, and its reward is n / 100."""

import sys

import numpy as np
from dopamine.replay_memory.circular_replay_buffer import OutOfGraphReplayBuffer


def write(suffix, first, episodes, junk=False, update_horizon=1):
    buffer = OutOfGraphReplayBuffer(
        (2, 2), stack_size=4, replay_capacity=20, batch_size=1, update_horizon=update_horizon, checkpoint_duration=99
    )
    for array in buffer._store.values():
        array[:] = 7 if junk else 0  # The buffer leaves its memory as it finds it.
    numbers = iter(range(first, 256))
    for length, ending in episodes:
        for index, n in zip(range(length), numbers, strict=False):
            is_last = index == length - 1
            frame, terminal = np.full((2, 2), n, np.uint8), is_last and ending == "terminal"
            buffer.add(frame, n % 3, n / 100, terminal, episode_end=is_last and ending == "cut")
    buffer.save(sys.argv[1], suffix)


write(0, 1, [(6, "terminal"), (7, "on")], junk=True)
write(2, 101, [(8, "terminal"), (4, "cut"), (5, "terminal")], update_horizon=3)

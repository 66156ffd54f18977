"""The replay buffer: a ring of transitions with pure functions over it, and the store that fills and saves it."""

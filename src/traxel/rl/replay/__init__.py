"""Replay: a ring of cells with pure functions over it, and the store that fills and saves it."""

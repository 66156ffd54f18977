"""Reads what a run left in its folder: its state and its curves. Nothing here changes a run."""

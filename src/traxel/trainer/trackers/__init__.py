"""Experiment trackers, which are fed from a run's event files as its checkpoints commit."""

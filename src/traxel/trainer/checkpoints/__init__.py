"""Checkpoints: their bytes, their place in a run's folder, and when they are written."""

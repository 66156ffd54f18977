"""Recorded experience: reading it for offline training, and writing what was played."""

"""Plays a policy: for its scores, for a video, or for a dataset."""

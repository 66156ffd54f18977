"""Collectors: they play an algorithm's policy in either kind of environment, and own the resets."""

"""Losses and metrics: those that are means over examples, and those of a whole set."""

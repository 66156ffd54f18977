"""Environments: compiled ones, and groups of Gymnasium's stepped on the host."""

"""Trains several seeds at each point of a grid, for the binaries and for Python."""

"""Algorithms, as pure functions that know nothing of environments or files."""

"""Environments written in JAX, which compile with the update."""

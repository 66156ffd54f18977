"""MBPO."""

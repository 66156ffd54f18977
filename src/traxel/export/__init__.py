"""Writes a trained function in formats that run without Traxel."""

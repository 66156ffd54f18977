"""Trainers that learn a world model from their own play, and a policy with its help."""

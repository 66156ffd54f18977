"""The train loop: the order of steps, evaluations and saves."""

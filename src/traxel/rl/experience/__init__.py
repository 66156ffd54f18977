"""The ways in which experience reaches an algorithm: fresh, through a replay, or from a dataset."""

"""The place that holds a run's files, local or remote, and their layout there."""

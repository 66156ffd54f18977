"""Settings that change with the step, or with the run's own evaluations."""

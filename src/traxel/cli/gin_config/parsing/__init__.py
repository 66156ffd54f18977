"""From a config's files to its statements."""

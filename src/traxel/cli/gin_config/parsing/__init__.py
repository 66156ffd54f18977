"""From a config's text to its statements."""

"""Where examples come from: arrays, datasets and streams."""

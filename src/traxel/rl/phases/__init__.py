"""Work between the epochs of real play, with counters of its own."""

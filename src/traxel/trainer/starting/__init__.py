"""How a run starts: from a checkpoint, from other weights, or from a seed."""

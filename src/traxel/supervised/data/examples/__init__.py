"""A set of examples, in order and in batches."""

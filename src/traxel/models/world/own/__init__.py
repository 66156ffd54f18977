"""A network of the user's own, as a world model."""

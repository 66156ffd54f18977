"""Code that a trainer calls between its steps."""

"""Text, as data for a language model."""

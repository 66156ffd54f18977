"""Text, as data for a language model or an encoder-decoder."""

"""Greedy, sampled and beam decoding, for language models and encoder-decoders."""

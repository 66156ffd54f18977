"""Language models and the encoder-decoder Transformer."""

"""A trained model, loaded for use."""

"""The shipped gin configs, installed as `traxel.configs`."""

"""Searches for hyperparameters. A study, like a run, is a folder."""

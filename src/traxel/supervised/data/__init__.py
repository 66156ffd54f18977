"""Labelled data: where it comes from, the order in which it is seen, and its batches."""

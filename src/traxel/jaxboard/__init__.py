"""Jaxboard: writes TensorBoard summaries without TensorFlow."""

from traxel.jaxboard.writer import SummaryWriter

__all__ = ["SummaryWriter"]

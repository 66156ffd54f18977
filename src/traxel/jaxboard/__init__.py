"""Jaxboard: writes TensorBoard summaries without TensorFlow."""

from traxel.jaxboard.layouts import Band
from traxel.jaxboard.writer import SummaryWriter

__all__ = ["Band", "SummaryWriter"]

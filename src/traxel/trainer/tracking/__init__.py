"""What a run logs: its metrics, history and summaries."""

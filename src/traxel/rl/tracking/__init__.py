"""What an RL run logs: the declarations that its trainers share, and the report of each epoch."""

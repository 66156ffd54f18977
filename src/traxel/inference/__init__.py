"""What a loaded policy, model and world model share."""

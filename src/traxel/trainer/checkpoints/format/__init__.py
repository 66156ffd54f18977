"""What a checkpoint holds, and its bytes."""

"""gin as people type it: reading it, checking that it has an effect, and writing it back."""

"""What a run learns from: examples, the target's answers and its features."""

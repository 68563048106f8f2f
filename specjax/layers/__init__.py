"""Layers that targets and drafters share. Attributes carry the checkpoints' names."""

"""Drafters that score a block of positions in one pass."""

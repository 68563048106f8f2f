"""Splitting a projection into attention heads, with their norms and rotary embedding."""

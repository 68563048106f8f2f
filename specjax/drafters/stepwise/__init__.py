"""Drafters that run once for each depth."""

"""Checks each GPU kernel against XLA on the user's own card, and keeps the fastest right choice."""

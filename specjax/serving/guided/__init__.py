"""Rounds that the host takes part in: for grammars, and for the likeliest tokens."""

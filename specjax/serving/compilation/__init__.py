"""Compiling programs: once, ahead of need, and for later runs too."""

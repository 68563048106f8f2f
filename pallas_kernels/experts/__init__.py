"""A mixture of experts: routing, and the picked experts' products."""

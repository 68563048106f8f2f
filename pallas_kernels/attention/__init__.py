"""Attention of a draft tree over the KV cache, and writes to that cache."""

"""The top-k and top-p cutoff, and drawing tokens."""

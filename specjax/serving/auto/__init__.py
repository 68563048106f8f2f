"""`nodes="auto"`: how many nodes to verify, from measured costs."""

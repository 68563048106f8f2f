"""Products with weight matrices, and the layout in which those are stored."""

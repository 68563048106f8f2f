"""A model's files, and the sources that modules take their weights from."""

"""Label files: finding them, reading their cells, and matching their rows to images."""

"""Showing a study: a page with figures, and a live display."""

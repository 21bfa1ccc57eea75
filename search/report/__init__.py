"""Showing a study: in sentences, tables, a live display and a page. Only the page needs matplotlib."""

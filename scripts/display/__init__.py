"""The terminal, the tables and the page."""

"""One file for each rewrite."""

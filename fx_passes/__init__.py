"""Graph rewrites that remove copies."""

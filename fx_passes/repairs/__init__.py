"""Equal ways to write what `to_edge` or a portable kernel refuses, or gets wrong."""

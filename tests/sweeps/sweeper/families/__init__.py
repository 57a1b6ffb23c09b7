"""Each file lists the cases of one sweep."""

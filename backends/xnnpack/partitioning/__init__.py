"""What goes to XNNPACK, and in which delegate calls."""

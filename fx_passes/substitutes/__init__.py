"""Equal functions that take the place of a library's own while a model is exported."""

"""What a generated program is made of. Each function adds a statement to a `Scope`."""

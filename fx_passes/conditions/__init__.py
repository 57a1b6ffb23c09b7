"""What a program and its calls must meet: declared sizes, guards and assertions."""

"""The `unclone` command. Nothing here is public API."""

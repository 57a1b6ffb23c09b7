"""What every rule builds on: operator facts, shapes, aliases, origins, the record, the rewriter."""

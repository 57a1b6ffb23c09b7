"""Equal forms of operators, in which XNNPACK takes them or runs them faster."""

"""What XNNPACK's partitioner would take, though its backend gets it wrong."""

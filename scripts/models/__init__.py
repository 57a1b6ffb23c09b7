"""From a MODEL argument to exported programs."""

"""All that is known of XNNPACK, apart from what the checker knows for itself."""

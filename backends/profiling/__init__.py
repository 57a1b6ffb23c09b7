"""Where a `.pte` spends its time and memory, measured on the runtime in a fresh process."""

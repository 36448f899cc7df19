"""What each operator means: its checks, and its form in primitives. This only builds graphs."""

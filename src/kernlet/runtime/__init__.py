"""Plans, the Programs that run them, and the disk cache."""

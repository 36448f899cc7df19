"""A small typed vector IR that describes one worker: a CPU task or a GPU work-item."""

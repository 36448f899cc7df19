"""Model files to graphs, by calling `ops`."""

"""The primitives, and the graph that holds them."""

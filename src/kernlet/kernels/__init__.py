"""Skeletons: they turn a fused group of primitives into IR."""

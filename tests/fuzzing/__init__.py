"""Damaged and odd model files, made from those of the other tests."""

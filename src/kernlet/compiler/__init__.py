"""Turns a graph into a Plan."""

"""Errors, leaves, regions and patterns, which every other floor uses."""

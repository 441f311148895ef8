"""Errors, leaves, regions and patterns, which all checkpoint code uses."""

"""Copies a tree from the devices to storage."""

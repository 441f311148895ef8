"""Finds checkpoints, and reads and writes each format."""

"""Copies a checkpoint from storage to the devices."""

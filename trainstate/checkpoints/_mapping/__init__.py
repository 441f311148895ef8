"""Compares a description with a target to give a plan. It does no I/O."""

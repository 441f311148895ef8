"""Orbax's format, read and written without Orbax."""

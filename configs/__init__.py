"""The gin files that ship with trainstate."""

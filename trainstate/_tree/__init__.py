"""Paths, serialisation, shardings and types, for any pytree."""

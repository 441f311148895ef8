"""Gin registration, and the errors for T5X's names that are left out."""

"""T5X's checkpoint classes and functions."""

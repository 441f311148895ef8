"""The reference trainer, its data and its T5. Only the command line uses it."""

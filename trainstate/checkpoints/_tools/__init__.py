"""Converting, comparing and verifying checkpoints, and the log."""

"""Plans how a checkpoint's arrays map to a target's, without doing any I/O."""

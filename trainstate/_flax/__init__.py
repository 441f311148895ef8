"""What is particular to Linen and NNX: variables, axis names and modules."""

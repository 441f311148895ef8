"""The parts from which the training and inference states are built."""

"""The steps of a run: the manager, retention and preemption."""

"""The threads that share a step's work."""

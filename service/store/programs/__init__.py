"""Stored programs, their versions and weights, and what a worker prepares of those."""

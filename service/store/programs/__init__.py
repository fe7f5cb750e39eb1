"""Stored programs, their weights, and what a worker prepares of those."""

"""Resident tensors as requests read, write and slice them. `store` keeps them on disk."""

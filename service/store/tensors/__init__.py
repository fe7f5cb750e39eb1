"""Resident tensors.

A tensor is its blob with its patches applied in order. Only a checkpoint, which moves patches into it, changes a blob.
"""

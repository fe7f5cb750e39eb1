"""What the service keeps in its data folder: programs and resident tensors. Every worker sees the same.

store.db    SQLite: programs, each tensor's current version, and replies kept for idempotency keys
files/      one immutable file of raw little-endian bytes for each of those versions, and for each large reply
reserve     disk space that is set aside for deleting
locks/      empty files, whose locks put the writers of a name in order
"""

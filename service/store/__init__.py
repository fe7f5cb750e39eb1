"""What the service keeps in its data folder: programs and resident tensors. Every worker sees the same.

store.db    SQLite: programs, each tensor's version and latest patches, replies kept for idempotency keys, and checksums
files/      raw little-endian bytes: one file for each tensor, program's weights, large patch and large reply
reserve     disk space that is set aside for deleting
locks/      empty files, whose locks put the writers of a name in order
backup/     while a backup runs, hard links to what it has yet to copy

A tensor is its file with its patches applied in order. Only a checkpoint, which moves patches into the file, ever
changes a file.
"""

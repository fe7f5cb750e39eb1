"""What is too large for a row. A blob has a random name, checksums, and a count of the rows that use it."""

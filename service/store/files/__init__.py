"""Paths on a local disk or in S3, with their locks and their errors."""

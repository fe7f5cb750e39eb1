"""The job queue: `jobs` serves the routes, `leases` the workers, and `space` holds both to the limits.

A transaction that changes a job's items and its counts locks the job's row first.
"""

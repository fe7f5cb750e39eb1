"""The job queue: `job_store` serves the routes, and `leases` the workers.

A transaction that changes a job's items and its counts locks the job's row first.
"""

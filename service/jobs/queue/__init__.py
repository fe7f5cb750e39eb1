"""The job queue: `ledger` for those who submit and watch, and `leases` for workers.

A transaction that changes a job's items and its counts locks the job's row first.
"""

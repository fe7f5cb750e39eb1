"""Batch jobs.

supervisor  starts and stops the worker process of `tensorops serve`
worker      the process that leases items from the queue and records their outcomes; `heartbeat` keeps its leases
turns       runs the items of one lease, and gives each its outcome
manager     what the routes call: submit, poll, fetch results, retry, cancel, delete
submission  checks a job, with `each` expanded, and saves what its items share (`saved_refs`, `saved_documents`)
runner      runs one item and writes its outputs, idempotently
items       checks one item; `plans` decides whether it streams, and `labelling` holds it to its inputs' dimensions
streaming/  reads and writes files, and runs an item that is larger than memory, chunk by chunk
queue/      the database of jobs and items
blobs       payloads, results and finished chunks, in a folder or an object store (`storage`)
failures    which failures are retried
"""

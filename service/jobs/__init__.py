"""Batch jobs.

supervisor  starts and stops the worker process of `tensorops serve`
worker      the process that leases items from the queue and records their outcomes
manager     what the routes call: submit, poll, fetch results, cancel, delete
runner      runs one item and writes its outputs, idempotently
items       checks one item, and decides whether it streams
streaming/  runs an item that is larger than memory, chunk by chunk
queue/      the database of jobs and items
blobs       payloads, results and finished chunks, in a folder or an object store (`storage`)
failures    which failures are retried
"""

"""Batch jobs.

manager     what the routes call: submit, poll, fetch results, cancel, delete
queue/      the database, from which workers take items under leases
blobs       payloads, results and finished chunks, in a folder or an object store
space       the room that those may take
items       checking and running one item
failures    which failures are tried again
streaming/  running an item that is larger than memory, chunk by chunk
worker      the process that takes items and runs them
supervisor  keeps one such process beside `tensorops serve`
"""

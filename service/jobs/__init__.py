"""Batch jobs.

manager     what the routes call: submit, poll, fetch results, retry, cancel, delete
items/      checks a job and its items, and decides which of them stream
queue/      the rows of jobs and items
workers/    the process that runs items, and its supervisor
files/      reads and writes the files under a namespace's roots
streaming/  runs an item that is larger than memory, chunk by chunk
migration   converts what the jobs of earlier formats kept in files
failures    which failures are retried
"""

"""A data folder as a whole.

store.db, files/      tensors, programs and idempotency keys
jobs.db, jobs/files/  the job queue. SQLite has one writer at a time, so in store.db jobs would hold up every change
jobs/ID/              the finished chunks of a job's streaming items
cache/                copies of blobs that are kept elsewhere
prepared/             models' weights, packed for this processor
reserve               disk space that is set aside for deleting
locks/                empty files, whose locks put the writers of a name in order
.backup-links/        while a backup runs, hard links to what it has yet to copy
"""

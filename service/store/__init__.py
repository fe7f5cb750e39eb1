"""What the service keeps: tensors, programs, and the rows and blobs of jobs.

storage      a database with its blobs, as one namespace sees it, and that namespace's quota
database/    SQLite and PostgreSQL behind one interface
blobs/       what is too large for a row, with its checksums, in a folder or an object store
files/       paths on a disk or in S3, with their locks and errors
replies      idempotency keys
tensors/     resident tensors
programs/    stored programs
pins         the versions of both that a job reads
migrations/  all that is known of earlier formats
folder/      a data folder as a whole: opening, backing up, verifying, and moving into a shared store
waiting      every wait ends when its caller's does
"""

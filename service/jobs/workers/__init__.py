"""Running items.

The `worker` leases them from the queue, and its `heartbeat` keeps the lease. `turns` gives each item of a lease its
outcome, and `runner` runs one, idempotently, when `admission` lets it. `gathering` writes a table of results. The
`supervisor` starts and stops the worker of `tensorops serve`.
"""

"""Running an item that is larger than memory.

`stages` divides the work so that each task needs little memory, and `running` does the tasks, here or
through `cluster` on Dask. A finished task is a file, so a later attempt goes on from there. `sources`
reads boxes of tensors, and `destinations` publishes the results.
"""

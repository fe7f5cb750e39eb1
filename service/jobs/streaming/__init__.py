"""Running an item that is larger than memory.

`division` divides the work into `stages` whose tasks need little memory, and `running` does the tasks, here or through
`cluster` on Dask. A finished task is a file, so a later attempt goes on from there, and `chunks` reads those back.
"""

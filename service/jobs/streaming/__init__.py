"""Reading and writing a job's files, and running an item that is larger than memory.

`opening` turns a `uri` into one of the `sources`, which read boxes of tensors; `archives` has .npz,
`zarr_arrays` has Zarr with its coordinates, and `cf` decodes.
`division` divides the work into `stages` whose tasks need little memory, and `running` does the tasks, here or through
`cluster` on Dask. A finished task is a file, so a later attempt goes on from there, and `chunks` reads those back.
`publishing` writes the results to their `destinations`, which may be in `zarr_groups`.
"""

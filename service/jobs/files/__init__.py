"""A job's files, which must lie under its `roots`.

`opening` turns a `uri` into one of the `sources`, which read boxes of tensors; `archives` has .npz, `zarr_arrays` has
Zarr with its coordinates, and `cf` decodes. `library_arrays` has the formats that libraries read: their `decoders` get
a `seekable` file, and may run in `isolation`, in a `decoder_process`. `stacks` join the files that `patterns` match.

`publishing` writes results to their `destinations`, which may be in `zarr_groups`, or files that one of the `writers`
fills. `tables` writes Parquet.
"""

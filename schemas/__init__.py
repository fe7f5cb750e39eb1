"""The wire format: dtypes, tensors, requests, replies and errors, and their codecs."""

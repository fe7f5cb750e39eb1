"""What crosses the wire: dtypes, tensors, requests, replies, errors and their encodings."""

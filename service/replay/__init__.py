"""Replay: answering a request that repeats an earlier one in all but its tensors' data, without decoding it."""

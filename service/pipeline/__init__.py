"""The one way through the service: read, decode, check and plan, run, store, encode."""

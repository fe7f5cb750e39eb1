"""The same store for several replicas: its rows in PostgreSQL, and its files in an object store, with a cache."""

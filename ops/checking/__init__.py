"""Holding a graph to its ops' rules, and lowering it to primitives."""

"""Model files as program definitions, one module for each format."""

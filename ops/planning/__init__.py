"""From primitives to the steps that a back end runs."""

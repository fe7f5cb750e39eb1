"""Compares one call's results across dialects, and translates a call from one dialect to another."""

"""Answering a repeated request from what was worked out for an earlier one."""

"""Decodes a text file whose encoding is not stated."""

import json


def decode(content: bytes) -> str:
    """UTF-8, -16 or -32, told by a byte-order mark or by an ASCII first character. Invalid bytes become U+FFFD."""
    return content.decode(json.detect_encoding(content), errors="replace")

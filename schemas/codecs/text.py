"""Decodes a text file whose encoding is not stated."""

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def decode(content: bytes, default: str = "utf-8") -> str:
    """Any Unicode encoding, with or without a byte-order mark, or else `default`. Invalid bytes become U+FFFD."""
    import chardet  # Its import takes 50 ms, and most runs read no text file.

    sample = content if len(content) > 64 else content * 32  # chardet needs several characters to go by.
    found = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=(*_UNICODE, default), no_match_encoding=default
    )
    return content.decode(found["encoding"] or "utf-8", errors="replace")  # A stray control character gives None.

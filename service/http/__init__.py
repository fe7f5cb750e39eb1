"""What every route needs of HTTP: reading a body, sending a reply, and deciding who gets in."""

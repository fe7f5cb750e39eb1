"""One interface to SQLite and PostgreSQL. Both take the same SQL, with parameters written `$1`, `$2` and so on."""

"""The formats of store.db.

Each script takes the format one version further, and `PRAGMA user_version` counts those applied. A released script
never changes: append another.
"""

_FIRST = """
    CREATE TABLE programs (
        name TEXT PRIMARY KEY,
        revision TEXT NOT NULL,
        entry TEXT NOT NULL,       -- its inputs and outputs, as JSON
        definition BLOB NOT NULL   -- the body of its PUT, as msgpack
    );
    CREATE TABLE tensors (
        name TEXT PRIMARY KEY,
        version INTEGER NOT NULL,
        dtype TEXT NOT NULL,
        shape TEXT NOT NULL,       -- as JSON
        device TEXT,
        tile_set TEXT,
        bytes INTEGER NOT NULL,
        expires REAL,              -- Unix time
        file TEXT NOT NULL UNIQUE
    );
    CREATE INDEX tensors_by_expiry ON tensors (expires) WHERE expires IS NOT NULL;
    CREATE TABLE replies (
        key TEXT PRIMARY KEY,
        fingerprint BLOB NOT NULL, -- SHA-256 of the request
        status INTEGER NOT NULL,
        headers TEXT NOT NULL,     -- as JSON
        body BLOB,                 -- or else in a file
        file TEXT,
        bytes INTEGER NOT NULL,    -- what counts toward the quota
        expires REAL NOT NULL
    );
    CREATE INDEX replies_by_expiry ON replies (expires);
    CREATE INDEX replies_by_file ON replies (file) WHERE file IS NOT NULL;

    CREATE TABLE folder (identity TEXT NOT NULL);
    INSERT INTO folder VALUES (lower(hex(randomblob(16))));

    CREATE TABLE totals (tensors INTEGER NOT NULL, bytes INTEGER NOT NULL, retired_version INTEGER NOT NULL);
    INSERT INTO totals VALUES (0, 0, 0);
    CREATE TRIGGER tensor_added AFTER INSERT ON tensors
        BEGIN UPDATE totals SET tensors = tensors + 1, bytes = bytes + new.bytes; END;
    CREATE TRIGGER tensor_removed AFTER DELETE ON tensors
        BEGIN UPDATE totals SET tensors = tensors - 1, bytes = bytes - old.bytes; END;
    CREATE TRIGGER reply_added AFTER INSERT ON replies BEGIN UPDATE totals SET bytes = bytes + new.bytes; END;
    CREATE TRIGGER reply_removed AFTER DELETE ON replies BEGIN UPDATE totals SET bytes = bytes - old.bytes; END;
"""

_NAMESPACES_PATCHES_AND_CHECKSUMS = """
    DROP TRIGGER tensor_added;
    DROP TRIGGER tensor_removed;
    DROP TRIGGER reply_added;
    DROP TRIGGER reply_removed;
    DROP INDEX tensors_by_expiry;
    DROP INDEX replies_by_expiry;
    DROP INDEX replies_by_file;
    ALTER TABLE programs RENAME TO old_programs;
    ALTER TABLE tensors RENAME TO old_tensors;
    ALTER TABLE replies RENAME TO old_replies;
    ALTER TABLE totals RENAME TO old_totals;

    CREATE TABLE programs (
        namespace TEXT NOT NULL,
        name TEXT NOT NULL,
        revision TEXT NOT NULL,
        bytes INTEGER NOT NULL,    -- what counts toward the quota
        file TEXT UNIQUE,          -- its large tensors, to which its definition then refers
        file_bytes INTEGER NOT NULL,
        checksum INTEGER NOT NULL, -- of the definition
        entry TEXT NOT NULL,       -- its inputs and outputs, as JSON
        definition BLOB NOT NULL,  -- the body of its PUT, as msgpack
        PRIMARY KEY (namespace, name)
    );
    CREATE TABLE tensors (
        namespace TEXT NOT NULL,
        name TEXT NOT NULL,
        version INTEGER NOT NULL,
        dtype TEXT NOT NULL,
        shape TEXT NOT NULL,       -- as JSON
        device TEXT,
        tile_set TEXT,
        bytes INTEGER NOT NULL,
        expires REAL,              -- Unix time
        file TEXT NOT NULL UNIQUE,
        file_version INTEGER NOT NULL,   -- The file holds this version for sure. Each later one has a patch.
        file_bytes INTEGER NOT NULL,
        sealed_version INTEGER NOT NULL, -- The checksums describe this one. It is later only during a checkpoint.
        sealed_bytes INTEGER NOT NULL,
        log INTEGER NOT NULL,            -- the weight of its patches
        PRIMARY KEY (namespace, name)
    );
    CREATE INDEX tensors_by_expiry ON tensors (expires) WHERE expires IS NOT NULL;
    CREATE INDEX tensors_with_patches ON tensors (file) WHERE log > 0;
    CREATE TABLE patches (
        base TEXT NOT NULL,        -- the tensor's file
        version INTEGER NOT NULL,
        file TEXT,
        file_bytes INTEGER NOT NULL,
        checksum INTEGER NOT NULL, -- of the body
        body BLOB NOT NULL,        -- empty if it is in the file
        PRIMARY KEY (base, version)
    );
    CREATE INDEX patches_by_file ON patches (file) WHERE file IS NOT NULL;
    CREATE TABLE replies (
        namespace TEXT NOT NULL,
        key TEXT NOT NULL,
        fingerprint BLOB NOT NULL, -- SHA-256 of the request
        status INTEGER NOT NULL,
        headers TEXT NOT NULL,     -- as JSON
        bytes INTEGER NOT NULL,    -- what counts toward the quota
        expires REAL NOT NULL,
        file TEXT,
        file_bytes INTEGER NOT NULL, -- 0 if format 1 did not keep it
        checksum INTEGER NOT NULL, -- of the body
        body BLOB NOT NULL,        -- empty if it is in the file
        PRIMARY KEY (namespace, key)
    );
    CREATE INDEX replies_by_expiry ON replies (expires);
    CREATE INDEX replies_by_file ON replies (file) WHERE file IS NOT NULL;
    CREATE TABLE checksums (
        file TEXT NOT NULL,
        segment INTEGER NOT NULL,  -- of 16 MiB
        sums BLOB NOT NULL,        -- for each block of 64 KiB, the top 63 bits of its XXH3, as a little-endian int64
        PRIMARY KEY (file, segment)
    );
    CREATE TABLE totals (
        namespace TEXT PRIMARY KEY,
        tensors INTEGER NOT NULL DEFAULT 0,
        bytes INTEGER NOT NULL DEFAULT 0,
        retired_version INTEGER NOT NULL DEFAULT 0
    );
    CREATE VIEW files AS
        SELECT file, file_bytes, 'tensor' AS kind, namespace, name FROM tensors
        UNION ALL SELECT file, file_bytes, 'program', namespace, name FROM programs WHERE file IS NOT NULL
        UNION ALL SELECT file, file_bytes, 'reply', namespace, key FROM replies WHERE file IS NOT NULL
        UNION ALL SELECT file, file_bytes, 'patch', '', base FROM patches WHERE file IS NOT NULL;

    CREATE TRIGGER tensor_added AFTER INSERT ON tensors BEGIN
        INSERT INTO totals VALUES (new.namespace, 1, new.bytes, 0)
            ON CONFLICT (namespace) DO UPDATE SET tensors = tensors + 1, bytes = bytes + new.bytes;
    END;
    CREATE TRIGGER tensor_grown AFTER UPDATE OF bytes ON tensors WHEN new.bytes != old.bytes BEGIN
        UPDATE totals SET bytes = bytes + new.bytes - old.bytes WHERE namespace = new.namespace;
    END;
    CREATE TRIGGER tensor_removed AFTER DELETE ON tensors BEGIN
        UPDATE totals SET tensors = tensors - 1, bytes = bytes - old.bytes WHERE namespace = old.namespace;
    END;
    CREATE TRIGGER program_added AFTER INSERT ON programs BEGIN
        INSERT INTO totals VALUES (new.namespace, 0, new.bytes, 0)
            ON CONFLICT (namespace) DO UPDATE SET bytes = bytes + new.bytes;
    END;
    CREATE TRIGGER program_removed AFTER DELETE ON programs BEGIN
        UPDATE totals SET bytes = bytes - old.bytes WHERE namespace = old.namespace;
    END;
    CREATE TRIGGER reply_added AFTER INSERT ON replies WHEN new.bytes > 0 BEGIN
        INSERT INTO totals VALUES (new.namespace, 0, new.bytes, 0)
            ON CONFLICT (namespace) DO UPDATE SET bytes = bytes + new.bytes;
    END;
    CREATE TRIGGER reply_removed AFTER DELETE ON replies WHEN old.bytes > 0 BEGIN
        UPDATE totals SET bytes = bytes - old.bytes WHERE namespace = old.namespace;
    END;

    INSERT INTO totals SELECT 'default', 0, 0, retired_version FROM old_totals;
    INSERT INTO programs SELECT 'default', name, revision, iif(length(definition) > 1024, length(definition), 0),
        NULL, 0, checksum(definition), entry, definition FROM old_programs;
    INSERT INTO tensors SELECT 'default', *, version, bytes, version, bytes, 0 FROM old_tensors;
    INSERT INTO replies SELECT 'default', key, fingerprint, status, headers, bytes, expires,
        file, iif(file IS NULL, 0, bytes), checksum(coalesce(body, x'')), coalesce(body, x'') FROM old_replies;
    DROP TABLE old_programs;
    DROP TABLE old_tensors;
    DROP TABLE old_replies;
    DROP TABLE old_totals;
"""

MIGRATIONS = [_FIRST, _NAMESPACES_PATCHES_AND_CHECKSUMS]

"""The tables of store.db, in PostgreSQL. `service/store/migrations.py` explains their columns.

Each script takes the format one version further. A released script never changes: append another.
"""

TABLES = ("programs", "tensors", "patches", "replies", "checksums", "totals", "files")
"""Here each has `tensorops_` in front, since the database may hold others."""

_FIRST = """
    CREATE TABLE tensorops_programs (
        namespace text COLLATE "C", name text COLLATE "C", revision text NOT NULL, bytes bigint NOT NULL,
        file text UNIQUE, file_bytes bigint NOT NULL, checksum bigint NOT NULL, entry text NOT NULL,
        definition bytea NOT NULL, PRIMARY KEY (namespace, name)
    );
    CREATE TABLE tensorops_tensors (
        namespace text COLLATE "C", name text COLLATE "C", version bigint NOT NULL, dtype text NOT NULL,
        shape text NOT NULL, device text, tile_set text, bytes bigint NOT NULL, expires double precision,
        file text NOT NULL UNIQUE, file_version bigint NOT NULL, file_bytes bigint NOT NULL,
        sealed_version bigint NOT NULL, sealed_bytes bigint NOT NULL, log bigint NOT NULL, PRIMARY KEY (namespace, name)
    );
    CREATE INDEX ON tensorops_tensors (expires) WHERE expires IS NOT NULL;
    CREATE TABLE tensorops_patches (
        base text, version bigint, file text, file_bytes bigint NOT NULL, checksum bigint NOT NULL, body bytea NOT NULL,
        PRIMARY KEY (base, version)
    );
    CREATE INDEX ON tensorops_patches (file) WHERE file IS NOT NULL;
    CREATE TABLE tensorops_replies (
        namespace text, key text, fingerprint bytea NOT NULL, status integer NOT NULL, headers text NOT NULL,
        bytes bigint NOT NULL, expires double precision NOT NULL, file text, file_bytes bigint NOT NULL,
        checksum bigint NOT NULL, body bytea NOT NULL, PRIMARY KEY (namespace, key)
    );
    CREATE INDEX ON tensorops_replies (expires);
    CREATE INDEX ON tensorops_replies (file) WHERE file IS NOT NULL;
    CREATE TABLE tensorops_checksums (
        file text, segment integer, sums bytea NOT NULL,
        content bytea, -- all of a small file, which is then not in the object store
        PRIMARY KEY (file, segment)
    );
    CREATE TABLE tensorops_totals (
        namespace text PRIMARY KEY, tensors bigint NOT NULL, bytes bigint NOT NULL, retired_version bigint NOT NULL
    );
    INSERT INTO tensorops_totals VALUES ('default', 0, 0, 0);
    CREATE VIEW tensorops_files AS
        SELECT file, file_bytes FROM tensorops_tensors
        UNION ALL SELECT file, file_bytes FROM tensorops_programs WHERE file IS NOT NULL
        UNION ALL SELECT file, file_bytes FROM tensorops_replies WHERE file IS NOT NULL
        UNION ALL SELECT file, file_bytes FROM tensorops_patches WHERE file IS NOT NULL;

    CREATE FUNCTION tensorops_count() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        added bigint := CASE TG_OP WHEN 'INSERT' THEN 1 WHEN 'DELETE' THEN -1 ELSE 0 END * TG_ARGV[0]::integer;
        grown bigint := coalesce(new.bytes, 0) - coalesce(old.bytes, 0);
    BEGIN
        IF added != 0 OR grown != 0 THEN
            INSERT INTO tensorops_totals AS t VALUES (coalesce(new.namespace, old.namespace), added, grown, 0)
                ON CONFLICT (namespace) DO UPDATE SET tensors = t.tensors + added, bytes = t.bytes + grown;
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER counted AFTER INSERT OR DELETE OR UPDATE OF bytes ON tensorops_tensors
        FOR EACH ROW EXECUTE FUNCTION tensorops_count(1);
    CREATE TRIGGER counted AFTER INSERT OR DELETE ON tensorops_programs
        FOR EACH ROW EXECUTE FUNCTION tensorops_count(0);
    CREATE TRIGGER counted AFTER INSERT OR DELETE ON tensorops_replies
        FOR EACH ROW EXECUTE FUNCTION tensorops_count(0);
"""

MIGRATIONS = [_FIRST]

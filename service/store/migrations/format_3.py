"""Makes the tables of format 3, and fills them from those of format 1 or 2, if there are any. No blob is rewritten.

Those formats had a store in store.db or in PostgreSQL, and a job queue with a version of its own.
"""

import hashlib
import re
import sqlite3
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from tensorops.ops.files import read_or_map
from tensorops.service.store.blobs import checksums
from tensorops.service.store.blobs.local import Blobs
from tensorops.service.store.database.base import Database, Row, Transaction

UNCONVERTED = "tensorops_unconverted"

_OLD = ("tensors", "patches", "programs", "replies", "checksums", "totals", "jobs", "items", "keys", "version")
_ONLY_SQLITE = """CREATE TABLE IF NOT EXISTS folder (identity text NOT NULL);
    INSERT INTO folder SELECT lower(hex(randomblob(16))) WHERE NOT EXISTS (SELECT 1 FROM folder)"""
_ONLY_POSTGRESQL = """CREATE UNLOGGED TABLE tensorops_claims (
        id text PRIMARY KEY, ticket bigserial, namespace text, written text[], read text[], expires timestamptz);
    CREATE INDEX ON tensorops_claims (namespace);
    DROP FUNCTION IF EXISTS tensorops_count CASCADE"""

_STORE_1_TO_2 = """
    CREATE TABLE {patches} (base, version, file, file_bytes, checksum, body);
    CREATE TABLE {checksums} (file, segment, sums);
    ALTER TABLE {totals} ADD namespace DEFAULT 'default'; ALTER TABLE {tensors} ADD namespace DEFAULT 'default';
    ALTER TABLE {programs} ADD namespace DEFAULT 'default'; ALTER TABLE {replies} ADD namespace DEFAULT 'default';
    ALTER TABLE {tensors} ADD file_version AS (version); ALTER TABLE {tensors} ADD file_bytes AS (bytes);
    ALTER TABLE {tensors} ADD sealed_version AS (version); ALTER TABLE {tensors} ADD sealed_bytes AS (bytes);
    ALTER TABLE {tensors} ADD log DEFAULT 0; ALTER TABLE {programs} ADD file; ALTER TABLE {programs} ADD file_bytes;
    ALTER TABLE {programs} ADD checksum; UPDATE {programs} SET checksum = checksum(definition);
    ALTER TABLE {replies} ADD file_bytes DEFAULT 0;
    ALTER TABLE {replies} ADD checksum; UPDATE {replies} SET checksum = checksum(body) WHERE file IS NULL"""
_QUEUE_UP_TO = {
    "0002": """
        ALTER TABLE {jobs} ADD name text; ALTER TABLE {jobs} ADD warnings text; ALTER TABLE {items} ADD file text;
        ALTER TABLE {jobs} ADD namespace text DEFAULT 'default'; ALTER TABLE {jobs} ADD progressed double precision;
        ALTER TABLE {jobs} ADD allowance text; ALTER TABLE {jobs} ADD input_bytes bigint;
        UPDATE {jobs} SET input_bytes = 0 WHERE finished IS NULL AND failed = 0""",  # A failed item lost its payload.
    "0003": """ALTER TABLE {jobs} ADD fetched_bytes bigint DEFAULT 0; ALTER TABLE {jobs} ADD first_root text;
        ALTER TABLE {items} ADD is_fetched boolean DEFAULT FALSE""",
}
_FROM_A_STORE = """
    INSERT INTO tensorops_tensors SELECT namespace, name, version, dtype, shape, device, tile_set, bytes, expires,
        file, file_version, file_bytes, sealed_version, sealed_bytes, log, 320 + length(name) FROM {tensors};
    INSERT INTO tensorops_patches SELECT base, version, 288 + length(body), file, checksum, body FROM {patches};
    INSERT INTO tensorops_programs SELECT namespace, name, 1, revision, '', NULL, NULL, NULL, entry, file,
        256 + length(entry) + length(definition), NULL, checksum, definition FROM {programs};
    INSERT INTO tensorops_program_names SELECT namespace, name, 1, 1, 256 + length(name) FROM {programs};
    INSERT INTO tensorops_replies SELECT namespace, sha256(convert_to(key, 'UTF8')), fingerprint, status, headers,
        expires, 384 + coalesce(length(body), 0), file, checksum, body FROM {replies} WHERE status != {stand_in};
    INSERT INTO tensorops_blobs SELECT file, 1, 0, bytes, NULL, {nothing} FROM (
        SELECT file, sealed_bytes AS bytes FROM {tensors} UNION ALL SELECT file, file_bytes FROM {patches}
        UNION ALL SELECT file, file_bytes FROM {programs} UNION ALL SELECT file, file_bytes FROM {replies}
    ) AS files WHERE file IS NOT NULL;
    INSERT INTO tensorops_totals SELECT namespace, 0, 0, retired_version, NULL, NULL FROM {totals}"""
_FROM_A_QUEUE = f"""
    INSERT INTO tensorops_jobs SELECT id, namespace, name, state, total, done, failed,
        CASE WHEN state NOT IN ('succeeded', 'cancelled') THEN input_bytes END, result_bytes, fetched_bytes, folder,
        CAST(allowance AS text), first_root, CAST(warnings AS text), created, started, served, progressed, finished, 512
        FROM {{jobs}};
    INSERT INTO tensorops_items SELECT job, position, namespace, item.state, is_small, token, attempts, worker,
        lease_end, fraction, item.result_bytes, is_fetched, file, NULL,
        CASE WHEN item.state != 'succeeded' THEN result END,
        256, NULL, NULL, CASE WHEN item.state = 'succeeded' THEN result ELSE payload END
        FROM {{items}} AS item JOIN {{jobs}} AS own ON own.id = job;
    CREATE TABLE {UNCONVERTED} AS SELECT id, namespace, folder, CAST(refs AS text) AS refs FROM {{jobs}}"""
_COUNT = """
    UPDATE tensorops_blobs SET counted =
        256 + bytes / 8192 + 4096 * CASE bytes WHEN 0 THEN 1 ELSE (bytes + 4095) / 4096 END;
    INSERT INTO tensorops_totals
    SELECT owner, sum(tensors), sum(own.counted + coalesce(blobs.counted, 0)), 0, NULL, NULL FROM (
        SELECT owner, 1 AS tensors, counted, blob FROM tensorops_tensors
        UNION ALL SELECT owner, 0, patch.counted, patch.blob
            FROM tensorops_patches AS patch JOIN tensorops_tensors AS tensor ON tensor.blob = base
        UNION ALL SELECT owner, 0, counted, weights FROM tensorops_programs
        UNION ALL SELECT owner, 0, counted, NULL FROM tensorops_program_names
        UNION ALL SELECT namespace, 0, counted, blob FROM tensorops_replies
        UNION ALL SELECT namespace, 0, counted, NULL FROM tensorops_jobs
        UNION ALL SELECT namespace, 0, counted, NULL FROM tensorops_items
    ) AS own LEFT JOIN tensorops_blobs AS blobs ON blobs.name = own.blob WHERE TRUE GROUP BY owner
    ON CONFLICT (namespace) DO UPDATE SET tensors = excluded.tensors, bytes = excluded.bytes"""


def upgrade(transaction: Transaction, database: Database, found: int, files: Blobs | None) -> None:
    is_remote, there = database.is_remote, {name for (name,) in transaction.query(database.list_tables)}
    tables = {name: each for name in _OLD for each in (f"tensorops_{name}", name if found else "") if each in there}
    old = {name: f"tensorops_old_{name}" for name in _OLD}
    dialect = {"bytewise": ' COLLATE "C"' * is_remote, "clustered": " WITHOUT ROWID" * (not is_remote)}
    # Beside a job's own row for its key, a store had one that stood in for it.
    dialect |= {"nothing": "''", "stand_in": "202"} if is_remote else {"nothing": "x''", "stand_in": "0"}

    def run(script: str) -> None:
        for statement in re.sub("--.*", "", script).format(**old, **dialect).split(";"):
            transaction.query(statement)

    run("DROP VIEW IF EXISTS tensorops_files" if is_remote else "DROP VIEW IF EXISTS files" if found else "SELECT 1")
    for name, table in tables.items():
        run(f"ALTER TABLE {table} RENAME TO {old[name]}")
    run(Path(__file__).with_suffix(".sql").read_text())
    run(_ONLY_POSTGRESQL if is_remote else _ONLY_SQLITE)
    if isinstance(transaction, sqlite3.Connection):
        transaction.create_function("checksum", 1, checksums.of)
        transaction.create_function("convert_to", 2, lambda text, _: text.encode())
        transaction.create_function("sha256", 1, lambda data: hashlib.sha256(data).digest())
    if found == 1 and not is_remote:
        run(_STORE_1_TO_2)
    if found:
        run(_FROM_A_STORE)
        _join_checksums(transaction, old["checksums"], files)
        _add_digests(transaction)
    if found and is_remote:
        run("INSERT INTO tensorops_parts SELECT file, 0, content FROM {checksums} WHERE content IS NOT NULL")
    if "jobs" in tables:
        ((version,),) = transaction.query(f"SELECT version_num FROM {old['version']}")
        for script in (script for later, script in _QUEUE_UP_TO.items() if later > version):
            run(script)
        run(_FROM_A_QUEUE)
        _move_keys(transaction, old["keys"])
    run("; ".join([_COUNT, *(f"DROP TABLE IF EXISTS {table}" for table in old.values())]))


def unconverted(database: Database) -> list[Row]:
    """The id, namespace, data folder and refs of each job that `jobs.migration` has yet to finish."""
    has_any = (UNCONVERTED,) in map(tuple, database.query(database.list_tables))
    return database.query(f"SELECT * FROM {UNCONVERTED}") if has_any else []


def _join_checksums(transaction: Transaction, table: str, files: Blobs | None) -> None:
    """A row had those of 16 MiB. Format 1 had none, and format 2 added them some time after its start."""
    joined = defaultdict[str, bytes](bytes)
    for name, sums in transaction.query(f"SELECT file, sums FROM {table} ORDER BY file, segment"):
        joined[name] += sums
    transaction.for_each("UPDATE tensorops_blobs SET sums = $2 WHERE name = $1", joined.items())
    for name, size in transaction.query("SELECT name, bytes FROM tensorops_blobs WHERE length(sums) = 0"):
        with suppress(FileNotFoundError):
            if files and len(content := read_or_map(files.path(name))[: size or None]) >= size:
                sums = checksums.of_blocks(content, checksums.blocks_in(len(content))).tobytes()
                transaction.query(
                    "UPDATE tensorops_blobs SET bytes = $2, sums = $3 WHERE name = $1", name, len(content), sums
                )


def _add_digests(transaction: Transaction) -> None:
    """The weights may be gigabytes in an object store, so their checksums stand for them."""
    content = "SELECT body, (SELECT sums FROM tensorops_blobs WHERE name = weights) FROM tensorops_programs"
    for (revision,) in transaction.query("SELECT revision FROM tensorops_programs"):
        parts = (
            part for part in transaction.query(f"{content} WHERE revision = $1", revision)[0] if type(part) is bytes
        )
        digest = f"sha256:{hashlib.sha256(b''.join(parts)).hexdigest()}"
        transaction.query("UPDATE tensorops_programs SET digest = $2 WHERE revision = $1", revision, digest)


def _move_keys(transaction: Transaction, table: str) -> None:
    """Outside `default`, a job's key was a return, its namespace and its hash. A line feed began a folder's lease."""
    for key, fingerprint, reply, expires in transaction.query(
        f"SELECT key, fingerprint, CAST(reply AS text), expires FROM {table}"
    ):
        if not key.startswith("\n"):
            namespace, _, hashed = key[1:].partition("/") if key[0] == "\r" else ("default", "", "")
            named = namespace, bytes.fromhex(hashed) or hashlib.sha256(key.encode()).digest()
            row = (*named, fingerprint, expires, 384 + len(reply), checksums.of(body := reply.encode()), body)
            insert = "INSERT INTO tensorops_replies VALUES ($1, $2, $3, 202, '{}', $4, $5, NULL, $6, $7)"
            transaction.query(f"{insert} ON CONFLICT DO NOTHING", *row)

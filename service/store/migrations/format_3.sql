-- Every database has all the tables, and uses those of its part: a store's, a job queue's, or both.
-- Times are Unix seconds. `counted` is what a row takes of its namespace's quota.
-- A row keeps its content as a `body` with its `checksum`, or else in a `blob`.

CREATE TABLE tensorops_totals (
    namespace text PRIMARY KEY,
    tensors bigint NOT NULL,
    bytes bigint NOT NULL,
    retired_version bigint NOT NULL, -- the highest that a deleted tensor has had
    own_limit bigint,                -- These hold for the write that sets them.
    common_limit bigint,
    CHECK (bytes <= own_limit AND bytes <= common_limit)
);
CREATE TABLE tensorops_blobs (
    name text PRIMARY KEY,
    uses bigint NOT NULL,
    counted bigint NOT NULL,
    bytes bigint NOT NULL,
    origin text,                     -- the blob and version that it is a copy of
    sums bytea NOT NULL              -- for each block of 64 KiB, the top 63 bits of its XXH3, as a little-endian int64
){clustered};
CREATE INDEX tensorops_copies ON tensorops_blobs (origin) WHERE origin IS NOT NULL;
CREATE TABLE tensorops_parts (blob text, number integer, content bytea NOT NULL, PRIMARY KEY (blob, number));
CREATE TABLE tensorops_garbage (
    name text PRIMARY KEY,
    due double precision NOT NULL,
    deletions integer NOT NULL,      -- that are still to be made
    is_dead boolean NOT NULL         -- If not, it may yet be committed.
);
CREATE TABLE tensorops_replies (
    namespace text,
    key bytea,                       -- SHA-256 of the Idempotency-Key
    fingerprint bytea NOT NULL,      -- SHA-256 of the request
    status integer NOT NULL,
    headers text NOT NULL,           -- as JSON
    expires double precision NOT NULL,
    counted bigint NOT NULL, blob text, checksum bigint, body bytea,
    PRIMARY KEY (namespace, key)
);
CREATE INDEX tensorops_replies_due ON tensorops_replies (expires);

-- An owner is a namespace, or /JOB/NAMESPACE for the version that a job has pinned, which shares the blobs.
CREATE TABLE tensorops_tensors (
    owner text{bytewise},
    name text{bytewise},
    version bigint NOT NULL,
    dtype text NOT NULL,
    shape text NOT NULL,             -- as JSON
    device text,
    tile_set text,
    bytes bigint NOT NULL,
    expires double precision,
    blob text NOT NULL,
    file_version bigint NOT NULL,    -- The blob holds this version for sure. Each later one has a patch.
    file_bytes bigint NOT NULL,
    sealed_version bigint NOT NULL,  -- The checksums describe this one. It is later only during a checkpoint.
    sealed_bytes bigint NOT NULL,
    log bigint NOT NULL,             -- the weight of its patches
    counted bigint NOT NULL,
    PRIMARY KEY (owner, name)
);
CREATE INDEX tensorops_tensors_by_blob ON tensorops_tensors (blob);
CREATE INDEX tensorops_tensors_due ON tensorops_tensors (expires) WHERE expires IS NOT NULL;
CREATE INDEX tensorops_tensors_patched ON tensorops_tensors (blob) WHERE log > 0;
CREATE TABLE tensorops_patches (
    base text,                       -- the tensor's blob
    version bigint,
    counted bigint NOT NULL, blob text, checksum bigint, body bytea,
    PRIMARY KEY (base, version)
);
CREATE TABLE tensorops_programs (
    owner text{bytewise},
    name text{bytewise},
    version bigint,                  -- negative for a draft, which has yet to be warmed up and committed
    revision text NOT NULL,
    digest text NOT NULL,
    created double precision,
    replaced double precision,       -- when it stopped being current, from which time it gives way in the quota
    expires double precision,        -- of a draft
    entry text NOT NULL,             -- its inputs and outputs, as JSON
    weights text,                    -- the blob of its large tensors, to which its definition refers
    counted bigint NOT NULL, blob text, checksum bigint, body bytea, -- its definition, as msgpack
    PRIMARY KEY (owner, name, version)
);
CREATE INDEX tensorops_programs_by_revision ON tensorops_programs (revision);
CREATE TABLE tensorops_program_names ( -- A row outlasts the name's versions, so that no number is used again.
    owner text{bytewise},
    name text{bytewise},
    current_version bigint,
    highest_version bigint NOT NULL,
    counted bigint NOT NULL,
    PRIMARY KEY (owner, name)
);
-- The workers that share this store, and the versions that each is asked to warm up.
CREATE TABLE tensorops_workers (id text PRIMARY KEY, folder text NOT NULL, expires double precision NOT NULL);
CREATE TABLE tensorops_warm_ups (worker text, revision text, expires double precision, PRIMARY KEY (worker, revision));

CREATE TABLE tensorops_jobs (
    id text{bytewise} PRIMARY KEY,
    namespace text NOT NULL,
    name text,
    state text NOT NULL DEFAULT 'queued',
    total integer NOT NULL,
    done integer NOT NULL DEFAULT 0,
    failed integer NOT NULL DEFAULT 0,
    input_bytes bigint,              -- null once its items are no longer kept, so that it cannot run again
    result_bytes bigint NOT NULL DEFAULT 0,
    fetched_bytes bigint NOT NULL DEFAULT 0,
    folder text,                     -- the data folder whose workers alone can run it, if any
    allowance text,                  -- the namespace's quota and roots as of the submission, as JSON
    first_root text,                 -- where its relative paths start, or else from the worker's first root
    warnings text,                   -- as JSON
    created double precision NOT NULL,
    started double precision,
    served double precision NOT NULL DEFAULT 0, -- when a worker last took items, since jobs take turns
    progressed double precision,     -- when an item last ended or got further
    finished double precision,
    counted bigint NOT NULL
);
CREATE INDEX tensorops_jobs_ended ON tensorops_jobs (finished);
CREATE INDEX tensorops_jobs_served ON tensorops_jobs (namespace, served);
CREATE INDEX tensorops_jobs_unfetched ON tensorops_jobs (namespace) WHERE fetched_bytes < result_bytes;
CREATE TABLE tensorops_items (
    job text{bytewise},
    position integer,                -- negative for a table, which gathers the results of others
    namespace text NOT NULL,
    state text NOT NULL DEFAULT 'queued',
    is_small boolean NOT NULL,
    token integer NOT NULL DEFAULT 0,    -- rises with every lease, and fences off earlier holders
    attempts integer NOT NULL DEFAULT 0, -- leases since it last made progress
    worker text,
    lease_end double precision,      -- for a queued item, the time before which it is not tried again
    fraction double precision NOT NULL DEFAULT 0,
    result_bytes bigint NOT NULL DEFAULT 0, -- 0 if it only says where the outputs went
    is_fetched boolean NOT NULL DEFAULT FALSE,
    file text,                       -- the file that `each` made it for
    stem text,                       -- of that file, if its content is the template that all such items share
    error bytea,                     -- of its last try
    counted bigint NOT NULL, blob text, checksum bigint, body bytea, -- the item, and once it succeeds its result
    PRIMARY KEY (job, position)
);
CREATE INDEX tensorops_items_in_state ON tensorops_items (state, job, position);
CREATE TABLE tensorops_folders (identity text PRIMARY KEY, expires double precision NOT NULL) -- those that are in use

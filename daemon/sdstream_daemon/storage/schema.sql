-- Blobs are msgpack unless noted. A change here needs a step in migrations.py.

CREATE TABLE meta (name TEXT PRIMARY KEY, value) WITHOUT ROWID;

CREATE TABLE models (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, record BLOB NOT NULL);

-- Dropped models that still have rows in other tables.
CREATE TABLE dropped (id INTEGER PRIMARY KEY);

-- What each model has been told since its base snapshot. `checksum` is the CRC-32.
CREATE TABLE log (
    model INTEGER NOT NULL,
    position INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    entry BLOB NOT NULL,
    UNIQUE (model, position)
);

-- A model file that holds the log up to `position`. A pinned one is kept like a daily one.
CREATE TABLE snapshots (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    model INTEGER NOT NULL,
    position INTEGER NOT NULL,
    time REAL NOT NULL,
    rows_learned INTEGER NOT NULL,
    size INTEGER NOT NULL,
    pinned INTEGER NOT NULL,
    file TEXT NOT NULL,
    scores BLOB NOT NULL,  -- compressed with zlib
    undone BLOB NOT NULL DEFAULT x'90'  -- the spans of the log that are no part of it
);
CREATE INDEX snapshots_by_model ON snapshots (model);

-- Each client's latest writes. `result` is NULL until the model has produced it.
CREATE TABLE receipts (
    client BLOB NOT NULL,
    seq INTEGER NOT NULL,
    time REAL NOT NULL,
    result BLOB,
    PRIMARY KEY (client, seq)
) WITHOUT ROWID;

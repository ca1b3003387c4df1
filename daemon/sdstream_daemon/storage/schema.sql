-- Blobs are msgpack unless noted. A change here needs a new user_version and a migration.
BEGIN;

CREATE TABLE meta (name TEXT PRIMARY KEY, value) WITHOUT ROWID;

CREATE TABLE models (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, record BLOB NOT NULL);

-- What each model has been told to learn since its base snapshot. `checksum` is the CRC-32.
CREATE TABLE log (
    model INTEGER NOT NULL,
    position INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    lesson BLOB NOT NULL,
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
    scores BLOB NOT NULL  -- compressed with zlib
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

-- Predictions made with an id, numbered in their order. events.py names the states.
CREATE TABLE events (
    n INTEGER PRIMARY KEY AUTOINCREMENT,
    model INTEGER NOT NULL,
    id TEXT NOT NULL,
    time REAL NOT NULL,
    state INTEGER NOT NULL DEFAULT 0,
    label BLOB NOT NULL DEFAULT x'',
    weight REAL NOT NULL DEFAULT 1,
    labelled REAL,    -- when its label came
    learned INTEGER,  -- the position of its lesson in the log
    classes BLOB NOT NULL,
    proba BLOB NOT NULL,  -- the prediction that was given, as little-endian float64
    x BLOB NOT NULL,
    UNIQUE (model, id)
);
CREATE INDEX events_by_state ON events (model, state);
CREATE INDEX late_events ON events (model, label) WHERE state = 2;

-- The labels that later ones replaced, which a rollback brings back.
CREATE TABLE old_labels (
    n INTEGER NOT NULL,
    labelled REAL NOT NULL,
    label BLOB NOT NULL,
    weight REAL NOT NULL,
    PRIMARY KEY (n, labelled)
) WITHOUT ROWID;

CREATE TRIGGER keep_old_label AFTER UPDATE OF labelled ON events
WHEN new.labelled > old.labelled BEGIN
    REPLACE INTO old_labels VALUES (old.n, old.labelled, old.label, old.weight);
END;

CREATE TRIGGER delete_old_labels AFTER DELETE ON events BEGIN
    DELETE FROM old_labels WHERE n = old.n;
END;

-- Counts of events, so that nothing has to scan them. Deleting an old event leaves it counted.
CREATE TABLE tally (
    model INTEGER NOT NULL,
    state INTEGER NOT NULL,
    label BLOB NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (model, state, label)
) WITHOUT ROWID;

CREATE TRIGGER count_new_event AFTER INSERT ON events BEGIN
    INSERT INTO tally VALUES (new.model, new.state, new.label, 1)
    ON CONFLICT (model, state, label) DO UPDATE SET count = count + 1;
END;

CREATE TRIGGER count_changed_event AFTER UPDATE OF state, label ON events BEGIN
    UPDATE tally SET count = count - 1
    WHERE model = old.model AND state = old.state AND label = old.label;
    INSERT INTO tally VALUES (new.model, new.state, new.label, 1)
    ON CONFLICT (model, state, label) DO UPDATE SET count = count + 1;
END;

PRAGMA user_version = 1;
COMMIT;

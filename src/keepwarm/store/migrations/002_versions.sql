-- Every definition seen, numbered per name. The digest covers the name.
CREATE TABLE tool_versions (
    digest TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    version INTEGER NOT NULL,
    definition TEXT NOT NULL,
    created DOUBLE PRECISION NOT NULL,
    UNIQUE (name, version)
);
-- Who has declared a definition. Only one that its owner has had in force can stand in for another.
CREATE TABLE tool_owners (
    digest TEXT NOT NULL,
    owner TEXT NOT NULL,
    allowed INTEGER NOT NULL,
    refusal TEXT NOT NULL, -- hold, deny or empty
    kinds TEXT NOT NULL, -- of the refused change, separated by commas
    seen DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (digest, owner)
);
CREATE TABLE tool_decisions (
    digest TEXT PRIMARY KEY,
    verdict TEXT NOT NULL,
    may_write INTEGER NOT NULL
);
-- Rolled back by the application: its text leaves the wire, but whoever still declares it may keep it.
CREATE TABLE tool_retired (digest TEXT PRIMARY KEY);
CREATE TABLE tool_log (
    id BIGINT PRIMARY KEY,
    at DOUBLE PRECISION NOT NULL,
    name TEXT NOT NULL,
    digest TEXT NOT NULL,
    kinds TEXT NOT NULL,
    outcome TEXT NOT NULL,
    actor TEXT NOT NULL,
    reason TEXT NOT NULL,
    conversation TEXT NOT NULL
);
CREATE INDEX tool_log_conversation ON tool_log (conversation, name, id);
CREATE INDEX tool_log_digest ON tool_log (digest);
-- One row, raised by whatever outdates what other processes have cached.
CREATE TABLE tool_epoch (epoch BIGINT NOT NULL);
INSERT INTO tool_epoch VALUES (0);
CREATE TABLE toolbox_conversations (
    id TEXT PRIMARY KEY,
    state TEXT NOT NULL,
    seen DOUBLE PRECISION NOT NULL
);

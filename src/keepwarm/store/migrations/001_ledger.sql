-- The key of the credential hash, shared by every replica.
CREATE TABLE secrets (name TEXT PRIMARY KEY, secret BYTEA NOT NULL);
-- Trees of content-addressed pieces, so that a change stores only the pieces that changed.
CREATE TABLE blobs (digest BYTEA PRIMARY KEY, is_branch INTEGER NOT NULL, data BYTEA NOT NULL);
-- What keeps a blob: a branch, by its digest, or a conversation, by its id.
CREATE TABLE holds (holder BYTEA NOT NULL, digest BYTEA NOT NULL REFERENCES blobs, PRIMARY KEY (holder, digest)) {clustered};
CREATE INDEX holds_digest ON holds (digest);
-- One row per request. store/ledger.py describes the columns.
CREATE TABLE requests (
    id {integer_key},
    conversation TEXT NOT NULL,
    parent BIGINT,
    started DOUBLE PRECISION NOT NULL,
    kind TEXT NOT NULL,
    arm TEXT NOT NULL,
    model TEXT NOT NULL,
    action TEXT NOT NULL,
    reason TEXT NOT NULL,
    changes TEXT NOT NULL,
    new_input INTEGER NOT NULL,
    results TEXT NOT NULL,
    lifetime INTEGER NOT NULL,
    overhead_tokens INTEGER NOT NULL,
    tools BYTEA,
    status INTEGER,
    error TEXT,
    stop_reason TEXT,
    input_tokens BIGINT,
    read_tokens BIGINT,
    write_5m_tokens BIGINT,
    write_1h_tokens BIGINT,
    output_tokens BIGINT,
    passes TEXT,
    cost_usd DOUBLE PRECISION,
    saved_usd DOUBLE PRECISION,
    verified TEXT,
    miss_reason TEXT,
    first_token_ms DOUBLE PRECISION,
    first_output_ms DOUBLE PRECISION,
    total_ms DOUBLE PRECISION,
    recording BYTEA,
    credential BIGINT NOT NULL,
    user_id BIGINT NOT NULL,
    warm_at DOUBLE PRECISION NOT NULL,
    state BYTEA,
    trace BYTEA,
    reply BIGINT
);
CREATE INDEX requests_conversation ON requests (conversation, id);
-- How a later request finds this one.
CREATE TABLE marks (mark BIGINT NOT NULL, variant BIGINT NOT NULL, request BIGINT NOT NULL, PRIMARY KEY (mark, variant, request)) {clustered};
CREATE INDEX marks_request ON marks (request);
-- When any process last began a periodic job.
CREATE TABLE chores (name TEXT PRIMARY KEY, began DOUBLE PRECISION NOT NULL);
INSERT INTO chores VALUES ('retention', 0);

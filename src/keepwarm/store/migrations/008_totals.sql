-- Sums of the ledger, which store/totals.py describes. `kind` stands for the labels, model, arm and cause together,
-- since those can be too long for an index. These outlive the requests, so they hold no conversation, user or text.
CREATE TABLE daily_totals (
    day INTEGER NOT NULL,
    kind BIGINT NOT NULL,
    labels TEXT NOT NULL,
    model TEXT NOT NULL,
    arm TEXT NOT NULL,
    cause TEXT NOT NULL,
    requests BIGINT NOT NULL,
    failed BIGINT NOT NULL,
    billed BIGINT NOT NULL,
    unpriced BIGINT NOT NULL,
    unestimated BIGINT NOT NULL,
    input_tokens DOUBLE PRECISION NOT NULL,
    read_tokens DOUBLE PRECISION NOT NULL,
    written_tokens DOUBLE PRECISION NOT NULL,
    output_tokens DOUBLE PRECISION NOT NULL,
    cost_usd DOUBLE PRECISION NOT NULL,
    saved_usd DOUBLE PRECISION NOT NULL,
    would_save_usd DOUBLE PRECISION NOT NULL,
    misses BIGINT NOT NULL,
    lost_tokens DOUBLE PRECISION NOT NULL,
    lost_usd DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (day, kind)
) {clustered};
-- The same for each conversation, and deleted with it.
CREATE TABLE conversation_totals (
    conversation TEXT NOT NULL,
    latest DOUBLE PRECISION NOT NULL,
    day INTEGER NOT NULL,
    kind BIGINT NOT NULL,
    labels TEXT NOT NULL,
    model TEXT NOT NULL,
    arm TEXT NOT NULL,
    cause TEXT NOT NULL,
    requests BIGINT NOT NULL,
    failed BIGINT NOT NULL,
    billed BIGINT NOT NULL,
    unpriced BIGINT NOT NULL,
    unestimated BIGINT NOT NULL,
    input_tokens DOUBLE PRECISION NOT NULL,
    read_tokens DOUBLE PRECISION NOT NULL,
    written_tokens DOUBLE PRECISION NOT NULL,
    output_tokens DOUBLE PRECISION NOT NULL,
    cost_usd DOUBLE PRECISION NOT NULL,
    saved_usd DOUBLE PRECISION NOT NULL,
    would_save_usd DOUBLE PRECISION NOT NULL,
    misses BIGINT NOT NULL,
    lost_tokens DOUBLE PRECISION NOT NULL,
    lost_usd DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (conversation, day, kind)
) {clustered};
CREATE INDEX conversation_totals_lost ON conversation_totals (lost_usd) WHERE misses > 0;
-- The requests that missed the cache. What differed is worked out again when it is shown.
CREATE TABLE misses (request BIGINT PRIMARY KEY, cause TEXT NOT NULL, lost_tokens BIGINT NOT NULL, lost_usd DOUBLE PRECISION NOT NULL) {clustered};
CREATE INDEX misses_cause ON misses (cause, lost_usd);
-- One row: how far the ledger has been summed, and the counters of /metrics. No request writes to it.
CREATE TABLE bookmark (revision BIGINT NOT NULL, state BYTEA);
INSERT INTO bookmark VALUES (0, NULL);

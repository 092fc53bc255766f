-- Release 0.1.0 overstated savings. Its figures are kept, under a name that no report adds up.
ALTER TABLE requests RENAME COLUMN saved_usd TO overstated_saved_usd;
ALTER TABLE requests ADD COLUMN saved_usd DOUBLE PRECISION;
ALTER TABLE requests ADD COLUMN labels TEXT NOT NULL DEFAULT '';
ALTER TABLE requests ADD COLUMN app BIGINT NOT NULL DEFAULT 0;
ALTER TABLE requests ADD COLUMN depth INTEGER NOT NULL DEFAULT 0;
ALTER TABLE requests ADD COLUMN continued_at DOUBLE PRECISION;
-- An application's habits are read from its newest rows, and from its account's while it has few.
CREATE INDEX requests_app ON requests (app, started);
CREATE INDEX requests_credential ON requests (credential, started);
-- The cache map: keyed digests of prefixes, each good until it expires. Losing it costs only money.
CREATE TABLE prefixes (digest BIGINT PRIMARY KEY, expires DOUBLE PRECISION NOT NULL, since DOUBLE PRECISION NOT NULL, note BIGINT NOT NULL) {clustered};

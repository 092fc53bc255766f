-- When each prefix was last sent, under a keyed digest. Losing this table or the next costs only money.
CREATE TABLE sightings (digest BIGINT PRIMARY KEY, sent DOUBLE PRECISION NOT NULL, sighting BYTEA NOT NULL) {clustered};
-- For each application and each account: how often each class of prefix came again, and how soon.
CREATE TABLE counts (digest BIGINT PRIMARY KEY, sent DOUBLE PRECISION NOT NULL, counts BYTEA);

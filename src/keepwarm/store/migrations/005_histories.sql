-- Only under `history = "patient"`: the messages of each conversation's last request, until its cache has expired.
CREATE TABLE histories (conversation TEXT PRIMARY KEY, expires DOUBLE PRECISION NOT NULL);
CREATE INDEX histories_expires ON histories (expires);
CREATE TABLE history_messages (conversation TEXT NOT NULL, place INTEGER NOT NULL, digest BYTEA NOT NULL, source BYTEA NOT NULL, PRIMARY KEY (conversation, place));

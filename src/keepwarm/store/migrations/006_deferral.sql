-- What deferring a request's tools cost, and the search blocks that were taken out of its reply.
ALTER TABLE requests ADD COLUMN deferred_tools INTEGER NOT NULL DEFAULT 0;
ALTER TABLE requests ADD COLUMN searches INTEGER NOT NULL DEFAULT 0;
ALTER TABLE requests ADD COLUMN empty_searches INTEGER NOT NULL DEFAULT 0;
ALTER TABLE requests ADD COLUMN search_ms DOUBLE PRECISION;
ALTER TABLE requests ADD COLUMN hidden BYTEA;

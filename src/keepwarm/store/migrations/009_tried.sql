-- What a request that was only observed or held out would have held and read, and how long its entry would have lived.
ALTER TABLE requests ADD COLUMN tried_tokens BIGINT;
ALTER TABLE requests ADD COLUMN tried_read_tokens BIGINT;
ALTER TABLE requests ADD COLUMN tried_lifetime INTEGER;

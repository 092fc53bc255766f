-- The front of each request's head, so that the pauses of a head that conversations share can be learnt.
ALTER TABLE requests ADD COLUMN head BIGINT NOT NULL DEFAULT 0;
ALTER TABLE requests ADD COLUMN head_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE requests ADD COLUMN head_lifetime INTEGER NOT NULL DEFAULT 0;
-- What keep-alive has spent on each day, counted in UTC from 1970, by all processes together.
CREATE TABLE refresh_spend (day INTEGER PRIMARY KEY, usd DOUBLE PRECISION NOT NULL);

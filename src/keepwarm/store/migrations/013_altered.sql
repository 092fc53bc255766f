-- Whether a request was sent in a form that its thinking needs keepwarm to repeat.
ALTER TABLE requests ADD COLUMN altered INTEGER NOT NULL DEFAULT 0;
CREATE INDEX requests_altered ON requests (started, conversation) WHERE altered = 1;

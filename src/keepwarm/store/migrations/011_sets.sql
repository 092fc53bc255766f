-- Who has declared each set of tools. store/versions/sets.py describes them.
CREATE TABLE tool_set_members (
    owner TEXT NOT NULL,
    app TEXT NOT NULL,
    tool_set TEXT NOT NULL,
    seen DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (owner, app, tool_set)
) {clustered};
-- Owners that begin alike must sort together, whatever the database's language.
{if_postgres} ALTER TABLE tool_owners ALTER owner TYPE TEXT COLLATE "C";
{if_postgres} ALTER TABLE tool_set_members ALTER owner TYPE TEXT COLLATE "C", ALTER tool_set TYPE TEXT COLLATE "C";
CREATE INDEX tool_set_members_set ON tool_set_members (tool_set, owner);
-- A definition can have any number of owners. With these, no question about it has to read them all.
CREATE INDEX tool_owners_app ON tool_owners (digest, app, allowed, owner);
CREATE INDEX tool_owners_refused ON tool_owners (digest, allowed, owner) WHERE refusal <> '';
CREATE INDEX tool_owners_refused_in_app ON tool_owners (digest, app, allowed) WHERE refusal <> '';
CREATE INDEX tool_log_digest_id ON tool_log (digest, id);
DROP INDEX tool_log_digest;
-- Retention finds old requests by their time.
CREATE INDEX requests_started ON requests (started, id);

-- A decision holds for one named application, or everywhere if `app` is empty.
CREATE TABLE tool_decisions_3 (
    digest TEXT NOT NULL,
    app TEXT NOT NULL,
    verdict TEXT NOT NULL,
    may_write INTEGER NOT NULL,
    PRIMARY KEY (digest, app)
);
INSERT INTO tool_decisions_3 SELECT digest, '', verdict, may_write FROM tool_decisions;
DROP TABLE tool_decisions;
ALTER TABLE tool_decisions_3 RENAME TO tool_decisions;
-- Who has declared a definition, and for which application. store/versions/owners.py describes `owner`.
CREATE TABLE tool_owners_3 (
    digest TEXT NOT NULL,
    owner TEXT NOT NULL,
    app TEXT NOT NULL,
    allowed INTEGER NOT NULL,
    refusal TEXT NOT NULL, -- hold, deny or empty
    kinds TEXT NOT NULL, -- of the refused change, separated by commas
    read_only INTEGER NOT NULL, -- the hint of its MCP server, when it was last allowed
    seen DOUBLE PRECISION NOT NULL,
    code TEXT NOT NULL, -- a hash of a toolbox's function, if known
    PRIMARY KEY (digest, owner, app)
);
-- A tool that is refused for starting to write was read-only when it was allowed.
INSERT INTO tool_owners_3
SELECT o.digest, o.owner, '', o.allowed, o.refusal, o.kinds, o.allowed * MAX(
    CASE WHEN v.name IS NOT NULL AND o.refusal <> '' AND o.kinds LIKE '%write%' THEN 1 ELSE 0 END
) OVER (PARTITION BY o.owner, v.name), o.seen, '' FROM tool_owners o LEFT JOIN tool_versions v ON v.digest = o.digest;
DROP TABLE tool_owners;
ALTER TABLE tool_owners_3 RENAME TO tool_owners;
CREATE INDEX tool_owners_owner ON tool_owners (owner);
-- Which definition replaced which. It is `witnessed` if one conversation or toolbox went from one to the other.
CREATE TABLE tool_successions (
    digest TEXT NOT NULL,
    replaces TEXT NOT NULL,
    app TEXT NOT NULL,
    witnessed INTEGER NOT NULL,
    PRIMARY KEY (digest, replaces, app)
);
CREATE INDEX tool_successions_replaces ON tool_successions (replaces);
ALTER TABLE tool_log ADD COLUMN app TEXT NOT NULL DEFAULT '';
ALTER TABLE tool_log ADD COLUMN replaces TEXT NOT NULL DEFAULT '';
-- A definition can have thousands of owners, so an owner of two is looked for among those of the rarer one.
CREATE TABLE owner_counts (digest TEXT PRIMARY KEY, owners BIGINT NOT NULL);
INSERT INTO owner_counts SELECT digest, COUNT(*) FROM tool_owners GROUP BY digest;
-- A logged change replaced what the same conversation, or the same toolbox, had in force before it.
UPDATE tool_log SET replaces = COALESCE((
    SELECT e.digest FROM tool_log e
    WHERE e.conversation = tool_log.conversation AND e.name = tool_log.name AND e.id < tool_log.id
    AND e.digest <> tool_log.digest AND e.outcome = 'allowed' AND EXISTS (
        SELECT 1 FROM tool_owners a WHERE a.digest = (
            SELECT digest FROM owner_counts WHERE digest IN (e.digest, tool_log.digest) ORDER BY owners LIMIT 1
        ) AND (e.conversation <> '' OR a.owner LIKE 'toolbox:%') AND 2 = (
            SELECT COUNT(*) FROM tool_owners b WHERE b.digest IN (e.digest, tool_log.digest) AND b.owner = a.owner
        )
    ) ORDER BY e.id DESC LIMIT 1
), '') WHERE kinds LIKE '%description%' OR kinds LIKE '%schema%';
DROP TABLE owner_counts;
INSERT INTO tool_successions
SELECT DISTINCT l.digest, l.replaces, '', 1 FROM tool_log l
JOIN tool_versions v ON v.digest = l.digest JOIN tool_versions w ON w.digest = l.replaces WHERE w.version < v.version;
-- Where the log does not say what a changed or withdrawn version replaced, it is its owner's version before it.
INSERT INTO tool_successions
SELECT guess.digest, w.digest, '', 0 FROM (
    SELECT digest, name, MAX(earlier) AS earlier FROM (
        SELECT v.digest, v.name, MAX(CASE WHEN o.allowed = 1 THEN v.version END) OVER (
            PARTITION BY o.owner, v.name ORDER BY v.version ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ) AS earlier FROM tool_versions v JOIN tool_owners o ON o.digest = v.digest
    ) AS by_owner GROUP BY digest, name
) AS guess JOIN tool_versions w ON w.name = guess.name AND w.version = guess.earlier
WHERE guess.digest IN (
    SELECT digest FROM tool_decisions WHERE verdict <> 'approved'
    UNION SELECT digest FROM tool_log WHERE kinds LIKE '%description%' OR kinds LIKE '%schema%'
    EXCEPT SELECT digest FROM tool_successions
);
-- The changes that a toolbox's conversation made for itself. Making one again moves it to the end.
CREATE TABLE toolbox_steps (
    conversation TEXT NOT NULL,
    app TEXT NOT NULL,
    change TEXT NOT NULL,
    position BIGINT NOT NULL,
    step TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (conversation, app, change)
);

-- The tokens of its new messages that a request would have read without keepwarm, since another had marked the same.
ALTER TABLE requests ADD COLUMN reread_tokens BIGINT;

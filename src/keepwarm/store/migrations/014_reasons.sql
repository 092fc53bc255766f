-- The reason for what keepwarm did, as a code that programs can read.
ALTER TABLE requests ADD COLUMN reason_code TEXT NOT NULL DEFAULT '';

"""What broke the cache, what it cost and what to change: from the ledger, transcripts or logged requests."""

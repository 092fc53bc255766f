"""Looking back at traffic: what it cost, why it missed the cache, and what would have changed that."""

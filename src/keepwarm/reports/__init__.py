"""What the ledger says: the pilot measures, /metrics, comparisons and the web pages."""

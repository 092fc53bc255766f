"""The ledger as web pages: the live dashboard, and the one file that `explain --html` writes."""

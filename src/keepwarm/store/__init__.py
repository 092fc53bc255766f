"""Conversation state and the ledger, on SQLite or PostgreSQL."""

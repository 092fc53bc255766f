"""Whose conversation a request belongs to, and which earlier request it continues."""

"""Refreshing idle prompts just before their cache entries expire."""

"""Carrying changes on models that take no system messages."""

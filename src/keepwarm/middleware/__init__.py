"""The engine inside a Python process, as middleware for the `anthropic` SDK."""

from keepwarm.middleware.middleware import Middleware

__all__ = ["Middleware"]

"""The gateway: the engine behind HTTP, for any client."""

"""The gateway: the pipeline behind HTTP, for any client."""

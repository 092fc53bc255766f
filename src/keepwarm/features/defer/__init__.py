"""Tools on demand, for a client that sends them all."""

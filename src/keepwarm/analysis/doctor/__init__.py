"""Trying each way of carrying a change on a real upstream: plan the requests, send them, and say what follows."""

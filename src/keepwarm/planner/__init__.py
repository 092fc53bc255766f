"""Decides what to send. Pure: no files, sockets or clocks, so everything here is a function of its arguments."""

"""The pure core: no files, sockets or clocks. Everything here is a function of its arguments."""

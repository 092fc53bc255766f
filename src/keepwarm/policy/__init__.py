"""Which version of a tool is in force, and who may change it."""

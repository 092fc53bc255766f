"""Which faithful form is cheapest, and where its markers go. Money only, and free of I/O."""

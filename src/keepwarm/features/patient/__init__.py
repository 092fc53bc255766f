"""Patient history: holding back a client's trims until making them is cheap."""

"""The faithful forms of a request. Meaning only: nothing here knows a price, reads a clock or touches a file."""

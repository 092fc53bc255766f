"""What a stage is given and what it gives back. The engine and the features both build on it."""

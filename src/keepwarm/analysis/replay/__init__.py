"""Running a recorded conversation again: as it went, and as it would go under other settings or tool versions."""

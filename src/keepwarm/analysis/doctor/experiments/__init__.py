"""Each module has `plan`, which gives its trials with their controls, and `judge`, which reads one answer."""

"""The measures of a pilot, and the comparison of its arms."""

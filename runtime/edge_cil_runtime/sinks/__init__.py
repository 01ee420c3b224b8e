"""Where a pipeline sends its results and events."""

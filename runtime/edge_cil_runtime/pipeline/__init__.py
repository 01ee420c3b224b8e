"""The path from a source's frames to results."""

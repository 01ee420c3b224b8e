"""The commands for comparing methods."""

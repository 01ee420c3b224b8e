"""Labelled images, from a folder or a table."""

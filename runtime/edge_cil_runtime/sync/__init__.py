"""Bringing two models to the same classes, over a file system or over HTTP."""

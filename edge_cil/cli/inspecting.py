"""The commands that examine an installation and its speed."""

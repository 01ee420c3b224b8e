"""Finds objects in a picture, with a detector that is fitted in closed form to patch features."""

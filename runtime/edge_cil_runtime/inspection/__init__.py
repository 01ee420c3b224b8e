"""Inspection from good parts: is this part like them, and where is it not? It is pure numpy and Pillow."""

"""From frames to items: find the things in view, follow them, and report each one once."""

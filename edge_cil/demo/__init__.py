"""The whole job on a synthetic belt of parts."""

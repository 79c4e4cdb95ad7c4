"""The formats of what users store, and how those of earlier releases are read."""

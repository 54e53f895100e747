"""Named state to files and back. Nothing here knows who owns the state."""

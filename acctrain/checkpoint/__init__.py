"""This package writes named state to files and reads it back. Nothing here knows who owns the state."""

"""Models for pictures."""

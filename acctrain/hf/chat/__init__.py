"""Turn conversations and documents into tokens."""

"""From conversations and documents to tokens."""

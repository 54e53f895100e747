"""The deadline alone, for a loop that the user keeps."""

"""Forward passes that compute only what a loss needs."""

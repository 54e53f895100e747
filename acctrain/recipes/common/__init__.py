"""These are the steps of reading that several built-in recipes take."""

"""The steps of reading that several built-in recipes take."""

"""The built-in recipes. Only they import transformers, datasets or peft."""

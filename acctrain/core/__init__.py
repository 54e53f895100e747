"""What a recipe is written against, and the arithmetic of training. Nothing here knows about other processes."""

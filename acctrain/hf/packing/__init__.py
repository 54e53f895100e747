"""Examples laid end to end without padding, and the attention that keeps them apart."""

"""This package holds LoRA adapters, and the frozen weights beneath them."""

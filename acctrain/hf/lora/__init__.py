"""LoRA adapters, and the frozen weights beneath them."""

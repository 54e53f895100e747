"""Settings: their types, units and validation. Nothing here imports torch."""

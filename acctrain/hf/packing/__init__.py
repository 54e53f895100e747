"""This package lays examples end to end without padding, and holds the attention that keeps them apart."""

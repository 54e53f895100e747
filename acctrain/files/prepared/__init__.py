"""Rows that have been prepared for training: encoded once, cached, and split."""

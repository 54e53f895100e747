"""Telling people and programs how a run is going. The main process alone does this."""

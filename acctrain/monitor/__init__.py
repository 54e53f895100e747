"""This package tells people and programs how a run is going. Only rank 0 does so."""

"""Find which column plays which role, and what its cells mean."""

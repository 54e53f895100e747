"""Turn picture files into cached pixels."""

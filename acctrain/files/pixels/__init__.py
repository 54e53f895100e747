"""From picture files to cached pixels."""

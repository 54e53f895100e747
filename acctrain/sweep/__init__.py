"""This package is `acctrain sweep`: successive halving over paused runs, inside one time budget."""

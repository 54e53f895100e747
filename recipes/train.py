"""`acctrain train`, as a script for launchers: `accelerate launch recipes/train.py [RECIPE] [flags]`."""

import sys

from acctrain.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())

"""`python -m kernel_loader`."""

import sys

from kernel_loader._cli import main

if __name__ == "__main__":
    sys.exit(main())

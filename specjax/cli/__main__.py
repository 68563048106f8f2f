"""`python -m specjax.cli`, for when the `specjax` script is not on the path."""

import sys

from specjax.cli import main

sys.exit(main())

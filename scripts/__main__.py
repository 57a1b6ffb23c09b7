"""`python -m unclone.scripts` is the `unclone` command."""

import sys

from unclone.scripts.cli import main

sys.exit(main())

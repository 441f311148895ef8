"""`python -m trainstate`."""

import sys

from trainstate import cli

sys.exit(cli.main())

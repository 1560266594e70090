"""`python -m exporter`."""

import sys

from exporter.commands.main import main

sys.exit(main())

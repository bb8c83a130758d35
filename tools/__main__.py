import sys

from featuredb_tools.cli import main

sys.exit(main())

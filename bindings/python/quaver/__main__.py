"""python -m quaver"""

import sys

from quaver.cli import main

sys.exit(main())

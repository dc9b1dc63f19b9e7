"""Where Jumar's code is, and since when this process has run it."""

import os
import time

FOLDER = os.path.dirname(__file__)
IMPORTED_AT = time.time()
"""A file that is newer than this may not be the code that runs."""

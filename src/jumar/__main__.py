import sys

from jumar.cli.main import main

sys.exit(main())

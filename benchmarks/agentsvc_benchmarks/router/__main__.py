"""`python -m agentsvc_benchmarks.router SETTINGS_JSON` runs a router until its standard input closes."""

import json
import sys

from pydantic import TypeAdapter

from agentsvc_benchmarks.router.server import run
from agentsvc_benchmarks.router.settings import Settings, StartError

if len(sys.argv) != 2:
    sys.exit(__doc__)
try:
    settings = TypeAdapter(Settings).validate_json(sys.argv[1])
    run(settings, lambda ready: print(json.dumps(ready), flush=True), until_input_ends=True)
except (StartError, OSError, ValueError) as error:
    sys.exit(f"the router cannot start: {error}")

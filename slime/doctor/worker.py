"""A probe's process: calls the function of that dotted path, and writes its finding to that file."""

import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from slime.core.plugins import load_function

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored
    function, result = sys.argv[1:]
    Path(result).write_text(json.dumps(asdict(load_function(function)())))

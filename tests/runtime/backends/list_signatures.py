"""Run where a real binding can be imported: print each dotted name's docstring, or null if it lacks that name."""

import importlib
import json
import sys
from functools import reduce

if __name__ == "__main__":
    module, missing = importlib.import_module(sys.argv[1]), object()
    found = {
        name: reduce(lambda owner, part: getattr(owner, part, missing), name.split("."), module)
        for name in json.load(sys.stdin)
    }
    json.dump({name: None if one is missing else one.__doc__ or "" for name, one in found.items()}, sys.stdout)

"""Prints a bundle's tensors, one to a line, for FileCheck."""

import json
import sys
from pathlib import Path

for entry in json.loads((Path(sys.argv[1]) / "manifest.json").read_text())["entries"]:
    print(entry["name"])
    for tensor in entry["tensors"]:
        cache = tensor.get("cache", {})
        shape = ",".join(map(str, tensor["shape"]))
        words = [tensor["name"], tensor["dtype"], shape, tensor["access"]]
        words += tensor.get("query_starts", {}).values()
        print(*words, *filter(None, [cache.get("preset"), cache.get("layout")]))

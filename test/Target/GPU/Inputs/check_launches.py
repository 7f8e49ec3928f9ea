"""Lists a manifest's launches, and fails where the code object's metadata disagrees."""

import json
import re
import sys
from pathlib import Path

manifest, notes = (Path(name).read_text() for name in sys.argv[1:])
metadata = {re.search(r"\.symbol:\s+(\w+)\.kd", k)[1]: k for k in notes.split("\n  - .")[1:]}

for entry in json.loads(manifest)["entries"]:
    for launch in entry["launches"]:
        kernel = metadata[launch["kernel"]]
        fields = dict(re.findall(r"\.(\w+):\s+(\d+)", kernel))
        sizes = [8 if a["kind"] in ("pointer", "scratch") else 4 for a in launch["arguments"]]
        threads = launch["workgroup"][0]
        assert sizes == sorted(sizes, reverse=True)
        assert sizes == [int(size) for size in re.findall(r"\.size:\s+(\d+)", kernel)]
        assert sum(sizes) == int(fields["kernarg_segment_size"])
        assert threads == int(fields["max_flat_workgroup_size"])
        assert launch["resources"]["lds_bytes"] == int(fields["group_segment_fixed_size"])
        print(f"{entry['name']}: {launch['kernel']}, {threads} threads")

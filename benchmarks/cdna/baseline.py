"""The checked-in costs that the tests compare with."""

import json
from collections.abc import Mapping

from cdna.cases import Case
from cdna.count_kvq import Decode
from kvq.paths import ROOT

PATH = ROOT / "test" / "Counts" / "baseline.json"
TOLERANCE = 0.03


def figures(decode: Decode, store_slots: float) -> dict[str, float]:
    return {
        "slots": round(decode.token.slots, 3),
        "lds_clocks": round(decode.token.lds_clocks, 3),
        "store_slots": round(store_slots, 3),
    }


def regressions(recorded: Mapping[str, float], actual: Mapping[str, float]) -> list[str]:
    return [
        f"{name} rose from {recorded[name]} to {value}"
        for name, value in actual.items()
        if value > recorded[name] * (1 + TOLERANCE)
    ]


def read(case: Case) -> dict[str, float]:
    return dict(json.loads(PATH.read_text())[str(case)])


def write(cases: Mapping[Case, Mapping[str, float]]) -> None:
    lines = (f'  "{case}": {json.dumps(values)}' for case, values in cases.items())
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""The limits that the kernels are tuned to. The page and the tests judge by the same ones."""

from dataclasses import dataclass

from cdna.cases import FP8, PRESET_NAMES, ULTRAQUANT, Case
from cdna.cost_model import CHIPS, load, matrix_share, modelled_time
from cdna.count_kvq import Decode, Launch, Report


@dataclass(frozen=True)
class Verdict:
    target: str
    case: Case
    value: float
    limit: float
    at_least: bool = False
    source: str = "Modelled"

    @property
    def met(self) -> bool:
        return self.value >= self.limit if self.at_least else self.value <= self.limit


def issue_load(case: Case, decode: Decode) -> Verdict:
    if case.preset == ULTRAQUANT:
        group, limit = f"UltraQuant on {case.chip}", {"gfx950": 0.75, "gfx942": 1.0}[case.chip]
    else:
        group, limit = f"TurboQuant `{case.layout}`", {"soa": 0.9, "aos": 1.1}[case.layout]
    return Verdict(f"Issue load, {group}", case, load(case, decode.token.slots), limit)


def lean_issue_load(case: Case, decode: Decode) -> Verdict:
    name = f"Issue load on gfx950, {PRESET_NAMES[case.preset]} `soa`"
    return Verdict(name, case, load(case, decode.token.slots), 0.55)


def lds_load(case: Case, decode: Decode) -> Verdict:
    return Verdict("LDS load", case, load(case, decode.token.lds_clocks), 0.75)


def against_flydsl(case: Case, decode: Decode, peer_slots: float) -> Verdict:
    return Verdict("Issue slots over FlyDSL's", case, decode.token.slots / peer_slots, 0.75)


def store_against_vllm(case: Case, slots: float, peer_slots: float) -> Verdict:
    return Verdict("Store's issue slots over vLLM's", case, slots / peer_slots, 1 / 3)


def in_flight(case: Case, decode: Decode, report: Report) -> Verdict:
    kibibytes = decode.peak_bytes_in_flight * report.resident_waves / 1024
    return Verdict("Peak KiB in flight for a CU", case, kibibytes, 32, at_least=True)


def spills(case: Case, report: Report) -> Verdict:
    count = sum(kernel["spills"] for kernel in report.resources.values())
    return Verdict("Spills", case, count, 0, source="Compile report")


def fetched(case: Case, launch: Launch) -> Verdict:
    name = "Cache bytes fetched over live bytes, Hk 4"
    return Verdict(name, case, launch.fetched_over_live, 1.1, source="Counted")


def every_cu_works(case: Case, launch: Launch) -> Verdict:
    share = launch.busy_workgroups / CHIPS[case.chip].compute_units
    name = "Busy workgroups for each CU, shapes E and F"
    return Verdict(name, case, share, 1, at_least=True, source="Counted")


def balance(case: Case, launch: Launch) -> Verdict:
    return Verdict("Largest workgroup over the mean, skewed batch", case, launch.imbalance, 2)


def speculative_slots(case: Case, decode: Decode, one_token: Decode) -> Verdict:
    name = f"Issue slots of {case.query_tokens} query tokens over one's"
    return Verdict(name, case, decode.token.slots / one_token.token.slots, 2.2)


def speculative_reads(case: Case, decode: Decode, one_token: Decode) -> Verdict:
    name = f"Cache bytes loaded for {case.query_tokens} query tokens over one's"
    ratio = decode.token.cache_bytes_loaded / one_token.token.cache_bytes_loaded
    return Verdict(name, case, ratio, 1, source="Counted")


def low_bit_slots(case: Case, decode: Decode, four_bits: Decode) -> Verdict:
    name = "Issue slots of 2 and 3 bits over 4 bits'"
    return Verdict(name, case, decode.token.slots / four_bits.token.slots, 1.25)


def calibrated_slots(case: Case, decode: Decode, turboquant: Decode) -> Verdict:
    name = "Issue slots of `kvq_4bit` over TurboQuant `soa`'s"
    return Verdict(name, case, decode.token.slots / turboquant.token.slots, 1.08)


def latent_issue_load(case: Case, decode: Decode) -> Verdict:
    name = f"Issue load, a TurboQuant latent with {case.group} heads on {case.chip}"
    return Verdict(name, case, load(case, decode.token.slots), 1)


def prefill_on_matrix_cores(case: Case, prefill: Decode) -> Verdict:
    share = matrix_share(case, prefill.token)
    return Verdict("MFMA's share of a prefill's issue slots", case, share, 0.6, at_least=True)


def against_fp8(case: Case, decode: Decode, fp8: Decode) -> Verdict:
    speedup = modelled_time(FP8, fp8.token) / modelled_time(case, decode.token)
    return Verdict("UltraQuant's speed over FP8's, gfx950", case, speedup, 1.8, at_least=True)

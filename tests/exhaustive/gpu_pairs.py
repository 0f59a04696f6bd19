"""Checks the GPU's bfloat16 logaddexp and logaddexp2 on all 2^32 pairs, against float64."""

import sys

import torch

import halfops

ROWS_AT_ONCE = 1024


def round_to_bfloat16(values):
    """Rounds float64 once. The conversions at the end, through float32, are then exact."""
    biased_exponent = values.view(torch.int64) >> 52 & 0x7FF
    ulp = ((biased_exponent - 7).clamp(min=1023 - 133) << 52).view(torch.float64)
    return (torch.round(values / ulp) * ulp).float().bfloat16()


def oracle(name, a, b):
    a, b = a.double(), b.double()
    values = getattr(torch, name)(a, b)
    # In base 2, equal operands give the only exact ties, which a rounded log(2) would break.
    return round_to_bfloat16(torch.where(a == b, a + 1, values) if name == "logaddexp2" else values)


def count_wrong(name, firsts, seconds):
    """Over all pairs of these values. Prints the first wrong one."""
    a, b = (x.reshape(-1) for x in torch.meshgrid(firsts, seconds, indexing="ij"))
    actual, expected = torch.from_dlpack(getattr(halfops, name)(a, b)), oracle(name, a, b)
    wrong = actual.view(torch.int16) != expected.view(torch.int16)
    [indices] = torch.where(wrong & ~(actual.isnan() & expected.isnan()))
    if len(indices):
        first = [x[indices[0]].item() for x in (a, b, actual, expected)]
        print("{}({}, {}) is {}, not {}".format(name, *first))
    return len(indices)


def main():
    values = torch.arange(-(2**15), 2**15, device="cuda").to(torch.int16).view(torch.bfloat16)
    counts = {
        name: sum(count_wrong(name, firsts, values) for firsts in values.split(ROWS_AT_ONCE))
        for name in ("logaddexp", "logaddexp2")
    }
    for name, count in counts.items():
        print(f"{name}: {count} wrong of {len(values) ** 2} pairs")
    return any(counts.values())


if __name__ == "__main__":
    sys.exit(main())

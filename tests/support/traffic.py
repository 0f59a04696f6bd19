"""The emulator's model of memory traffic: see tests/emulator/traffic.h."""

import ctypes
from typing import NamedTuple

from cuda_driver import call, context, emulator, library

SECTOR_BYTES = 32


class Launch(NamedTuple):
    kernel: str
    blocks: int
    sampled_blocks: int
    loads: float  # Sectors, over the whole grid.
    stores: float

    @property
    def moved_bytes(self):
        return SECTOR_BYTES * (self.loads + self.stores)


class _Traffic(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_char_p),
        ("blocks", ctypes.c_longlong),
        ("sampled_blocks", ctypes.c_longlong),
        ("loads", ctypes.c_double),
        ("stores", ctypes.c_double),
    )


def survey(work):
    """The launches that `work` makes. Only memory allocated with the survey setting is counted."""
    with emulator.setting("survey", 1):
        work()
        with context():
            call("cuCtxSynchronize")
    take = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(("emulator_take_traffic", library()))
    launches, t = [], _Traffic()
    while take(ctypes.byref(t)):
        launches.append(Launch(t.kernel.decode(), t.blocks, t.sampled_blocks, t.loads, t.stores))
    return launches

"""DLPack capsules and CUDA array interfaces that are wrong get an exception, never a crash."""

import ctypes
import types
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import numpy as np
import pytest

import halfops

Deleter = ctypes.CFUNCTYPE(None, c_void_p)
TENSOR = [
    ("data", c_void_p),
    *[(name, c_int32) for name in ("device_type", "device_id", "ndim")],
    *[("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)],
    *[("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)],
]
OWNER = [("manager", c_void_p), ("deleter", Deleter)]


class Legacy(ctypes.Structure):
    _fields_ = (*TENSOR, *OWNER)


class Versioned(ctypes.Structure):
    _fields_ = (("major", c_uint32), ("minor", c_uint32), *OWNER, ("flags", c_uint64), *TENSOR)


NAMES = {Legacy: b"dltensor", Versioned: b"dltensor_versioned"}
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Producer:
    """Hands out one capsule for the float32 values 0 to 5, with `changes` to its fields."""

    def __init__(self, layout=Versioned, name=None, **changes):
        self.values, self.name, self.deletions = np.arange(6, dtype="f"), name or NAMES[layout], []
        fields = {"data": self.values.ctypes.data, "device_type": 1, "ndim": 2, "shape": (2, 3)}
        fields |= {"code": 2, "bits": 32, "lanes": 1, "major": 1}
        fields |= {"deleter": Deleter(self.deletions.append)} | changes
        self.managed = layout()
        for field, value in fields.items():
            as_c = (c_int64 * len(value))(*value) if isinstance(value, tuple) else value
            setattr(self.managed, field, as_c)
        self.capsule = new_capsule(ctypes.addressof(self.managed), self.name, None)
        self.device = (1, 0)

    def __dlpack__(self, **options):
        return self.capsule

    def __dlpack_device__(self):
        return self.device


CONSUMERS = [
    halfops.sum,
    halfops.softmax,
    lambda x: halfops.logaddexp(np.zeros((2, 3), "f"), 1.0, out=x),
    lambda x: halfops.adagrad_step(np.zeros((2, 3), "f"), x, np.zeros((2, 3), "f"), step=1),
]
each_layout = pytest.mark.parametrize("layout", NAMES)


@each_layout
@pytest.mark.parametrize(
    ("changes", "total"),
    [
        ({}, 15),
        ({"byte_offset": 20, "strides": (-3, -1)}, 15),
        ({"ndim": 0, "shape": None, "byte_offset": 8}, 2),
        ({"shape": (0, 3), "data": None}, 0),
        ({"shape": (1, 3), "strides": (2**63 - 1, 1)}, 3),
        ({"minor": 99}, 15),
    ],
    ids=str,
)
def test_unusual_but_valid_capsule(layout, changes, total):
    producer = Producer(layout, **changes)
    assert halfops.sum(producer) == total
    assert producer.deletions == [ctypes.addressof(producer.managed)]


@each_layout
def test_capsule_without_a_deleter(layout):
    assert halfops.sum(Producer(layout, deleter=Deleter())) == 15


@each_layout
@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        *[({"device_type": kind}, ValueError, "device") for kind in (0, -1, 4, 12, 2**31 - 1)],
        ({"device_type": 2, "device_id": -1}, ValueError, "device"),
        *[({"code": code}, TypeError, "dtype") for code in (1, 3, 4, 5, 7, 255)],
        *[({"bits": bits}, TypeError, "dtype") for bits in (0, 1, 8, 33, 255)],
        *[({"lanes": lanes}, TypeError, "dtype") for lanes in (0, 2, 65535)],
        *[({"ndim": ndim}, ValueError, "shape") for ndim in (-1, 65, 2**31 - 1, -(2**31))],
        ({"shape": None}, ValueError, "shape"),
        ({"shape": (2, -3)}, ValueError, "negative"),
        ({"shape": (-2, -3)}, ValueError, "negative"),
        ({"shape": (0, -(2**63))}, ValueError, "negative"),
        ({"shape": (2**32, 2**32)}, ValueError, "overflow"),
        ({"shape": (2**32, 2**32), "strides": (0, 0)}, ValueError, "overflow"),
        ({"shape": (0, 2**62, 2**62), "ndim": 3}, ValueError, "overflow"),
        ({"shape": (2,) * 64, "ndim": 64}, ValueError, "overflow"),
        ({"strides": (2**62, 1)}, ValueError, "overflow"),
        ({"strides": (1, -(2**63))}, ValueError, "overflow"),
        ({"byte_offset": 2**64 - 4}, ValueError, "overflow"),
        ({"data": None}, ValueError, "null"),
        ({"data": None, "byte_offset": 64}, ValueError, "null"),
    ],
    ids=lambda value: str(value)[:50] if isinstance(value, dict) else "",
)
def test_malformed_capsule_is_refused_and_deleted_once(layout, changes, error, words):
    for consume in CONSUMERS:
        producer = Producer(layout, **changes)
        with pytest.raises(error, match=words):
            consume(producer)
        assert len(producer.deletions) == 1


@pytest.mark.parametrize(
    "changes", [{"code": 255}, {"bits": 33}, {"lanes": 2}, {"ndim": 65}, {"data": None}], ids=str
)
def test_asarray_of_a_malformed_capsule(changes):
    """It asks again for a dtype that only NumPy may know, so each request gets a new capsule."""
    producers = [Producer(**changes) for _ in range(2)]
    capsules = (producer.capsule for producer in producers)
    x = types.SimpleNamespace(
        __dlpack__=lambda **_: next(capsules), __dlpack_device__=lambda: (1, 0)
    )
    with pytest.raises((ValueError, TypeError), match=r"^x .*(dtype|shape|null)"):
        halfops.asarray(x)


@pytest.mark.parametrize("major", [0, 2, 2**32 - 1])
def test_another_major_version_is_not_read(major):
    producer = Producer(major=major, shape=ctypes.cast(8, POINTER(c_int64)))
    with pytest.raises(BufferError, match=f"version {major}"):
        halfops.sum(producer)
    assert len(producer.deletions) == 1


@each_layout
def test_capsule_used_twice(layout):
    producer = Producer(layout)
    assert halfops.sum(producer) == 15
    with pytest.raises(TypeError, match="unused DLPack capsule"):
        halfops.sum(producer)
    within_one_call = Producer(layout)
    with pytest.raises(TypeError, match="unused DLPack capsule"):
        halfops.logaddexp(within_one_call, within_one_call)
    assert len(producer.deletions) == len(within_one_call.deletions) == 1


@pytest.mark.parametrize("flags", [1, 2], ids=["read_only", "copied"])
def test_capsule_that_must_not_be_written(flags):
    producer = Producer(flags=flags)
    with pytest.raises(ValueError, match="out"):
        halfops.logaddexp(np.zeros((2, 3), "f"), 1.0, out=producer)
    assert producer.values.tolist() == [0, 1, 2, 3, 4, 5]


def test_something_else_than_a_dlpack_capsule():
    producer = Producer(name=b"another_library")
    for returned in (producer.capsule, None, 7, b"dltensor"):
        producer.capsule = returned
        with pytest.raises(TypeError, match="unused DLPack capsule"):
            halfops.sum(producer)
    assert not producer.deletions


@pytest.mark.parametrize("device", [None, (), (1,), (1, 0, 0), ("cpu", 0), (2**70, 0), (-1, 0)])
def test_malformed_dlpack_device(device):
    producer = Producer()
    producer.device = device
    with pytest.raises(TypeError, match="__dlpack_device__"):
        halfops.sum(producer)


@pytest.mark.parametrize(
    ("key", "values"),
    {
        "version": [None, -1, 4, 2**70, "3"],
        "shape": [None, 6, [6], (6.0,), (-6,), (2**70,), (2**40, 2**40), (1,) * 65],
        "strides": [4, (), (4, 4), ("4",), (2**62,), (-(2**63),), (2**70,)],
        "typestr": [None, "", b"<f4", "\ud800"],
        "data": [None, 4096, (), (4096,), (0, False), (-1, False), (2**70, False), ("0", False)],
        "stream": [0, -1, 2**70, "1"],
        "mask": [True],
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_cuda_interface_is_refused_before_the_driver_is_asked(key, values):
    valid = {"version": 3, "shape": (6,), "typestr": "<f4", "data": (4096, False)}
    for value in values:
        x = types.SimpleNamespace(__cuda_array_interface__=valid | {key: value})
        for consume in CONSUMERS:
            with pytest.raises(ValueError, match=key):
                consume(x)


@pytest.mark.parametrize("interface", [None, 3, [("version", 3)]])
def test_cuda_interface_that_is_no_dict(interface):
    with pytest.raises(TypeError, match="not a dict"):
        halfops.sum(types.SimpleNamespace(__cuda_array_interface__=interface))


def test_host_array_interface_is_left_to_numpy():
    interface = np.zeros(3, "f").__array_interface__ | {"shape": (2**40,)}
    with pytest.raises(TypeError, match="must be a NumPy array"):
        halfops.sum(types.SimpleNamespace(__array_interface__=interface))

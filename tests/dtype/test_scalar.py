"""The scalar type: construction, arithmetic, comparison, hashing and printing."""

import copy
import io
import math
import numbers
import operator
import pickle
import re
import weakref
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import halfops
from halfops import bfloat16
from oracles import as_float64, assert_same_values, bf16_round, bf16_round_exact, bf16_value

ALL_BITS = np.arange(2**16, dtype=np.uint16)
SPECIAL = [0.0, -0.0, 1.0, -3.0, 0.1, 257.0, 3e38, 2.0**-126, 2.0**-133, math.inf, math.nan]
SAMPLE = bf16_round([*SPECIAL, *np.random.default_rng(0).standard_normal(12)]).tolist()


def test_is_a_float_to_python_and_numpy():
    x = bfloat16(1.5)
    assert isinstance(x, np.floating)
    assert isinstance(x, numbers.Real)
    assert (x.dtype, x.shape, x.itemsize, x.real, x.imag) == (np.dtype(bfloat16), (), 2, 1.5, 0)
    assert type(x.item()) is float
    assert (float(x), int(x), complex(x), bool(x)) == (1.5, 1, 1.5 + 0j, True)
    assert (math.floor(x), math.ceil(x)) == (1, 2)
    assert not bfloat16(-0.0)
    assert not bfloat16()
    assert int(bfloat16(2.0**127)) == 2**127
    with pytest.raises(ValueError, match="NaN"):
        int(bfloat16("nan"))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, 1),
        (None, math.nan),
        (1 + 2**-8 + 2**-30, 1.0078125),
        (257 * 2**100, 2.0**108),
        (257 * 2**100 + 1, 258 * 2.0**100),
        (-259 * 2**100 + 1, -258 * 2.0**100),
        (np.int64(257 * 2**54 + 1), 258 * 2.0**54),
        (np.uint64(257 * 2**55 + 1), 258 * 2.0**55),
        (Fraction(257) + Fraction(1, 10**30), 258),
        (Fraction(-257) - Fraction(1, 10**30), -258),
        (Decimal("258.999999999999999999999999"), 258),
        (np.nextafter(np.longdouble(257), np.inf), 258),
        (np.float16(1.5), 1.5),
        (np.array(2.5), 2.5),
        ("1e-50", 0),
    ],
)
def test_every_source_is_rounded_once(value, expected):
    array = np.zeros(4, bfloat16)
    array[0] = value
    array[1:2].fill(value)
    array[2:3] = np.array([value], object).astype(bfloat16)
    array[3] = scalar = bfloat16(value)
    assert type(scalar) is bfloat16
    assert_same_values(array, np.full(4, float(expected)))


@pytest.mark.parametrize("value", [1e39, -(10**39), 10**400, -(10**400)])
def test_overflow_is_reported(value):
    with pytest.warns(RuntimeWarning, match="overflow"):
        assert float(bfloat16(value)) == (math.inf if value > 0 else -math.inf)
    array = np.ones(1, bfloat16)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        array[0] = value
    assert array.tolist() == [1]


def test_what_is_no_real_number_is_refused():
    for value in (1j, object()):
        with pytest.raises(TypeError, match="real number"):
            bfloat16(value)
    with pytest.raises(TypeError, match="argument"):
        bfloat16(1, 2)
    with pytest.raises(ValueError, match="sequence"):
        np.ones(2, bfloat16)[0] = [1, 2]


def test_a_sequence_makes_an_array():
    x = bfloat16([[1, 2.5]])
    assert (x.dtype, x.tolist()) == (np.dtype(bfloat16), [[1, 2.5]])


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "lt", "le", "eq", "ne", "gt", "ge"]
)
def test_operators(name):
    operation = getattr(operator, name)
    with np.errstate(all="ignore"):
        for a in SAMPLE:
            for b in SAMPLE:
                exact = operation(np.float64(a), np.float64(b))
                for left, right in [(bfloat16(a), bfloat16(b)), (bfloat16(a), b), (a, bfloat16(b))]:
                    result = operation(left, right)
                    if isinstance(exact, np.bool):
                        assert result is exact
                    else:
                        assert type(result) is bfloat16
                        assert repr(float(result)) == repr(float(bf16_round(exact)))


def test_other_operators():
    x = bfloat16(7.5)
    results = [x // 2, x % 2, *divmod(x, 2), x**2, 2 ** bfloat16(3), -x, +x, abs(-x)]
    assert [type(result) for result in results] == [bfloat16] * 9
    assert [float(result) for result in results] == [3, 1.5, 3, 1.5, 56.25, 8, -7.5, 7.5, 7.5]


@pytest.mark.parametrize(
    ("other", "dtype"),
    [
        (True, bfloat16),
        (2**70, bfloat16),
        (0.1, bfloat16),
        (1j, np.complex64),
        (np.int8(2), bfloat16),
        (np.int16(2), np.float32),
        (np.int64(2), np.float64),
        (np.float16(2), np.float32),
        (np.float32(2), np.float32),
        (np.float64(2), np.float64),
    ],
)
def test_promotion(other, dtype):
    assert type(bfloat16(3) * other) is dtype
    assert type(other * bfloat16(3)) is dtype


def test_python_numbers_are_rounded_before_they_are_used():
    assert bfloat16(0.1) == 0.1
    assert bfloat16(0.1) != np.float64(0.1)
    assert float(bfloat16(1) + 257) == 256
    assert bfloat16(1) != "1"
    assert (bfloat16(2) * np.ones(3, bfloat16)).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("a", "operation", "b", "message"),
    [
        (3e38, operator.add, 3e38, "overflow"),
        (1e-30, operator.mul, 1e-30, "underflow"),
        (1, operator.truediv, 0, "divide by zero"),
        (math.inf, operator.sub, math.inf, "invalid"),
    ],
)
def test_errstate(a, operation, b, message):
    with np.errstate(all="raise"), pytest.raises(FloatingPointError, match=message):
        operation(bfloat16(a), bfloat16(b))


def test_hash_is_that_of_the_float():
    bits = ALL_BITS[ALL_BITS & 0x7FFF <= 0x7F80]
    assert list(map(hash, bits.view(bfloat16))) == list(map(hash, bf16_value(bits).tolist()))
    nan = bfloat16("nan")
    assert {nan: 1}[nan] == {2: 1}[bfloat16(2)]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.1, "0.1"),
        (-0.0, "-0.0"),
        (1, "1.0"),
        (math.pi, "3.14"),
        (100.5, "100.5"),
        (568, "568.0"),
        (1000, "1e+03"),
        (65536, "6.55e+04"),
        (1e-4, "0.0001"),
        (2.0**-133, "9e-41"),
        (-math.inf, "-inf"),
        (-math.nan, "nan"),
    ],
)
def test_str_and_repr(value, text):
    x = bfloat16(value)
    assert str(x) == f"{x}" == text
    assert repr(x) == f"halfops.bfloat16({text})"
    names = {"halfops": halfops, "inf": math.inf, "nan": math.nan}
    assert_same_values(eval(repr(x), names), x)


def test_str_is_the_shortest_that_reads_back():
    bits = ALL_BITS[1:0x7F80]
    values = bf16_value(bits)
    texts = [str(x) for x in bits.view(bfloat16)]
    assert_same_values(bf16_round([float(text) for text in texts]), values)
    # Were any shorter decimal to do, then so would one of the two that enclose the value.
    shorter, owners = [], []
    for text, value in zip(texts, values.tolist(), strict=True):
        decimal = Decimal(text).normalize().as_tuple()
        if len(decimal.digits) > 1 and not 100 <= value < 1000:
            tenth = int("".join(map(str, decimal.digits))) // 10
            shorter += [float(f"{tenth + step}e{decimal.exponent + 1}") for step in (0, 1)]
            owners += [value, value]
    assert not (bf16_round(shorter) == owners).any()


@pytest.mark.parametrize("spec", [".3", ".2f", "+10.4e", "g", "%", "_.1f", "<12"])
def test_format(spec):
    for value in (2.0**-14, 1232.0, -math.inf):
        assert format(bfloat16(value), spec) == format(value, spec)


def test_round():
    assert [round(bfloat16(x)) for x in (2.5, 3.5, -0.6)] == [2, 4, -1]
    assert type(round(bfloat16(2.5))) is int
    for x in bfloat16(np.linspace(1, 30, 200)):
        rounded = round(x, 1)
        assert type(rounded) is bfloat16
        assert float(rounded) == bf16_round_exact(round(Fraction(float(x)), 1))


def test_is_integer_and_ratio():
    assert [bfloat16(x).is_integer() for x in (3, 3.5, math.inf)] == [True, False, False]
    assert bfloat16(0.1).as_integer_ratio() == (205, 2048)
    with pytest.raises(OverflowError):
        bfloat16("inf").as_integer_ratio()


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickle_and_copy_keep_the_bits(protocol):
    for x in np.array([0x3DCD, 0x8000, 0xFF81], np.uint16).view(bfloat16):
        for clone in (pickle.loads(pickle.dumps(x, protocol)), copy.copy(x), copy.deepcopy(x)):
            assert type(clone) is bfloat16
            assert clone.tobytes() == x.tobytes()


def test_has_the_attributes_of_float16():
    assert set(dir(np.float16)) <= set(dir(bfloat16))
    for name in dir(np.float16):
        assert hasattr(bfloat16(1), name) == hasattr(np.float16(1), name), name


@pytest.mark.parametrize(
    "read",
    [
        bytes,
        bytearray,
        np.void,
        np.bytes_,
        lambda x: x.data.tobytes(),
        lambda x: np.frombuffer(x, np.uint16).tolist(),
        lambda x: [getattr(memoryview(x), name) for name in ("shape", "itemsize", "readonly")],
    ],
)
def test_the_buffer_is_as_that_of_float16(read):
    bits = np.uint16(0x3F81)
    assert read(bits.view(bfloat16)) == read(bits.view(np.float16))


def test_the_buffer_is_not_written_or_taken_for_a_number():
    with pytest.raises(TypeError, match="read-write"):
        io.BytesIO(b"12").readinto(bfloat16(1))
    assert memoryview(bfloat16(1)).format == "2x"


@pytest.mark.parametrize(
    "expression",
    [
        "Sub(1.5), Sub('1.5'), Sub(T(1.5)), Sub(x), T(x), Sub([1.5])",
        "x + x, 1 - x, x * T(2), -x, +x, abs(x), x < 2, x == T(1.5), round(x, 1), round(x)",
        "x.dtype == T, np.dtype(Sub) == T, np.array([x, x]), np.full(2, x), np.exp2(x + 0.5)",
        "str(x), repr(x), f'{x:.2f}', hash(x), x.item(), x.as_integer_ratio(), len(bytes(x))",
        "copy.copy(x), pickle.loads(pickle.dumps(x)), x.unit, weakref.ref(x)() is x, T(1) % x",
    ],
)
def test_a_subclass_behaves_as_one_of_float16(expression):
    def describe(base):
        class Sub(base):
            def __rmod__(self, other):
                return "reflected"

        x = Sub(1.5)
        x.unit = "m"
        names = {"T": base, "Sub": Sub, "x": x, "weakref": weakref}
        values = eval(expression, globals() | names)
        text = repr(
            [(type(v).__name__, np.asarray(v).dtype.name, np.asarray(v).tolist()) for v in values]
        )
        return re.sub(r"(np\.|halfops\.)?b?float16|str\d+", "T", text)

    assert describe(bfloat16) == describe(np.float16)


@pytest.mark.parametrize(("legacy", "text"), [("1.25", "1.5"), ("2.1", "halfops.bfloat16(1.5)")])
def test_repr_obeys_legacy_printing(legacy, text):
    with np.printoptions(legacy=legacy):
        assert repr(bfloat16(1.5)) == text


def test_item_raises_nothing_for_any_bits():
    with np.errstate(all="raise"):
        assert_same_values(ALL_BITS.view(bfloat16).tolist(), as_float64(ALL_BITS.view(bfloat16)))

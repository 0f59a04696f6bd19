"""Every kind of tensor that PyTorch makes is read rightly or refused, and autograd sees writes."""

import gc
import signal
import sys
import weakref

import numpy as np
import pytest

import halfops
from oracles import peer
from processes import output_of

torch = peer("torch")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LENGTH, OFFSET = 64, 1000


def ones(*shape, **options):
    return torch.ones(shape or LENGTH, **options)


ADAM = ["param", "grad", "exp_avg", "exp_avg_sq"]


def adam_step(name, tensor):
    halfops.adam_step(*(tensor if key == name else ones() for key in ADAM), step=1)


# A call for each way in which an array comes in, and the name of that argument.
READERS = [
    ("x", halfops.sum),
    ("x", halfops.isnan),
    ("x", halfops.softmax),
    ("x", halfops.asarray),
    ("x", halfops.cuda.to_device),
    ("x", lambda t: halfops.cast(t, "f")),
    ("b", lambda t: halfops.logaddexp(ones(), t)),
    ("out", lambda t: halfops.logaddexp(ones(), 1, out=t)),
    ("out", lambda t: halfops.sum(ones(2, LENGTH), 0, out=t)),
    ("where", lambda t: halfops.softmax(ones(), where=t)),
    ("bias", lambda t: halfops.layer_norm(ones(), None, t)),
    ("grad", lambda t: halfops.cross_entropy(ones(), 0, grad=t)),
    (r"arrays\[1\]", lambda t: halfops.weighted_sum([ones(), t], [1, 1])),
    *((name, lambda t, name=name: adam_step(name, t)) for name in ADAM),
]


def assert_refused(tensor, error, words):
    for name, read in READERS:
        with pytest.raises(error, match=f"^{name} .*{words}"):
            read(tensor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("offset", [0, OFFSET])
def test_storage_that_was_freed_or_shrunk(offset, stride, dtype):
    tensor = ones(4096, dtype=dtype)[offset::stride][:LENGTH]
    needed = (offset + stride * (LENGTH - 1) + 1) * dtype.itemsize
    tensor.untyped_storage().resize_(needed)
    assert halfops.asarray(tensor).tolist() == [1] * LENGTH
    for size in needed - 1, 1, 0:
        tensor.untyped_storage().resize_(size)
        assert_refused(tensor, ValueError, "(freed or resized|null)")
    assert halfops.asarray(tensor[:0]).size == 0


class Wrapper(torch.Tensor):
    """A subclass with no storage, as DTensor and the quantizers' tensors are."""

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def fake():
    with peer("torch._subclasses").FakeTensorMode():
        return ones(OFFSET + LENGTH)[OFFSET:]


WITHOUT_MEMORY = {
    "meta": lambda: ones(OFFSET + LENGTH, device="meta")[OFFSET:],
    "fake": fake,
    "zero": lambda: torch._efficientzerotensor(OFFSET + LENGTH)[OFFSET:],
    "wrapper": lambda: Wrapper._make_wrapper_subclass(Wrapper, [LENGTH], [1], OFFSET),
    "masked": lambda: torch.masked.masked_tensor(ones(), ones() > 0),
}


@pytest.mark.parametrize("kind", WITHOUT_MEMORY)
def test_tensor_without_memory(kind):
    assert_refused(WITHOUT_MEMORY[kind](), ValueError, "no host or CUDA memory")


@pytest.mark.parametrize("transform", ["vmap", "grad", "functionalize"])
def test_tensor_inside_a_transform(transform):
    seen = []

    def function(x):
        with pytest.raises(ValueError, match=r"^x .*torch\.func"):
            halfops.sum(x[..., 3:])
        seen.append(True)
        return x.sum()

    getattr(torch.func, transform)(function)(ones(2, LENGTH))
    assert seen


def test_dtensor():
    dist, tensors = torch.distributed, peer("torch.distributed.tensor")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        whole = tensors.DTensor.from_local(
            ones(OFFSET + LENGTH), tensors.init_device_mesh("cpu", (1,)), [tensors.Replicate()]
        )
        assert_refused(whole[OFFSET:], ValueError, "DTensor .*to_local")
        assert halfops.sum(whole[OFFSET:].to_local()) == LENGTH
    finally:
        dist.destroy_process_group()


OTHER_LAYOUTS = {
    "coo": ("to_dense", lambda: ones().to_sparse()),
    "csr": ("to_dense", lambda: ones(8, 8).to_sparse_csr()),
    "nested": ("nested", lambda: torch.nested.nested_tensor([ones(), ones(3)])),
    "jagged": ("nested", lambda: torch.nested.nested_tensor([ones()], layout=torch.jagged)),
    "quantized": ("dequantize", lambda: torch.quantize_per_tensor(ones(), 0.5, 0, torch.qint8)),
}


@pytest.mark.parametrize("kind", OTHER_LAYOUTS)
def test_tensor_that_is_not_plain_elements(kind):
    words, make = OTHER_LAYOUTS[kind]
    assert_refused(make(), TypeError, words)


def test_dtype_that_numpy_lacks():
    # Not complex32, which ml_dtypes gives to NumPy 2.5.
    for dtype in torch.bits8, torch.bits16:
        with pytest.raises(TypeError, match=r"^x "):
            halfops.asarray(torch.empty(4, dtype=dtype))


@pytest.mark.parametrize("shape", [(), (1,), (LENGTH,), (2, 3)])
def test_pending_negation(shape):
    dense = torch._neg_view(torch.full(shape, 2.0))
    for negated in dense, torch.nn.Parameter(dense), torch.full(shape, 1 + 2j).conj().imag:
        assert_refused(negated, ValueError, "resolve_neg")
        assert halfops.max(negated.resolve_neg()) == -2


def test_to_dlpack_passes_on_only_tensors_that_it_could_read():
    plain, freed = ones(), ones(OFFSET + LENGTH)[OFFSET:]
    freed.untyped_storage().resize_(0)
    assert halfops.to_dlpack(plain) is plain
    for tensor in torch._neg_view(plain), freed, WITHOUT_MEMORY["zero"]():
        with pytest.raises(ValueError, match=r"^x "):
            halfops.to_dlpack(tensor)


def test_pending_conjugation_or_negation_of_another_dtype():
    with pytest.raises(TypeError, match=r"^x .*conjugate"):
        halfops.asarray(torch.full((2,), 1j).conj())
    with pytest.raises(ValueError, match=r"^x .*resolve_neg"):
        halfops.asarray(torch._neg_view(ones(dtype=torch.int32)))


class Subclass(torch.Tensor):
    pass


def for_inference():
    with torch.inference_mode():
        return ones()


ORDINARY = {
    "parameter": lambda: torch.nn.Parameter(ones()),
    "subclass": lambda: ones().as_subclass(Subclass),
    "inference": for_inference,
    "shared": lambda: ones().share_memory_(),
    "from_numpy": lambda: torch.from_numpy(np.ones(LENGTH + 1, "f")[1:]),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_tensor_is_read_and_written(kind):
    tensor = ORDINARY[kind]()
    assert halfops.sum(tensor) == LENGTH
    assert halfops.logaddexp2(tensor, 1, out=tensor) is tensor
    assert tensor.tolist() == [2] * LENGTH


def test_overrides_are_not_asked_and_stay_in_force():
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    tensor, sparse = ones(), ones().to_sparse()
    with Spy():
        halfops.logaddexp2(tensor, 1, out=tensor)
        with pytest.raises(TypeError, match="sparse"):
            halfops.sum(sparse)
        assert tensor.tolist() == [2] * LENGTH
    assert seen == ["tolist"]


def test_lazy_clone_is_written_alone():
    original = ones()
    clone = torch._lazy_clone(original)
    halfops.logaddexp2(clone, 1, out=clone)
    assert (original.tolist(), clone.tolist()) == ([1] * LENGTH, [2] * LENGTH)


def test_view_keeps_the_memory_when_the_tensor_takes_another():
    tensor = ones()
    view, storage = halfops.asarray(tensor), weakref.ref(tensor.untyped_storage())
    tensor.data = torch.zeros(3)
    gc.collect()
    assert storage() is not None
    assert view.tolist() == [1] * LENGTH
    del view
    gc.collect()
    assert storage() is None


def test_calls_keep_no_reference():
    tensor, sparse = ones(), ones().to_sparse()
    watched = [tensor, tensor.untyped_storage(), sparse, torch._C._increment_version]
    before = [*map(sys.getrefcount, watched)]
    halfops.logaddexp(tensor, 1, out=tensor)
    with pytest.raises(TypeError):
        halfops.logaddexp(tensor, sparse)
    gc.collect()
    assert [*map(sys.getrefcount, watched)] == before


WRITERS = {
    "sum": lambda t: halfops.sum(ones(2, LENGTH), 0, out=t),
    "max": lambda t: halfops.max(ones(2, LENGTH), 0, out=t),
    "logaddexp": lambda t: halfops.logaddexp(t, 1, out=t),
    "cast": lambda t: halfops.cast(ones(), "f", out=t),
    "softmax": lambda t: halfops.softmax(t, out=t),
    "rms_norm": lambda t: halfops.rms_norm(t, ones() * 3, out=t),
    "cross_entropy": lambda t: halfops.cross_entropy(t, 0, grad=t),
    "weighted_sum": lambda t: halfops.weighted_sum([t], [2], out=t),
    "a_view": lambda t: halfops.cast(ones(3), "f", out=t.detach()[1:4]),
    "adam_step": lambda t: adam_step("param", t),
    "a_moment": lambda t: adam_step("exp_avg_sq", t),
    "adagrad_step": lambda t: halfops.adagrad_step([t], [ones()], [ones()], step=1),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_autograd_sees_a_write(writer):
    w = torch.nn.Parameter(ones())
    y = (w * w).sum()
    WRITERS[writer](w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_pytorch_without_the_c_interface_of_dlpack():
    code = """if True:
        import torch, halfops
        torch.Tensor.__dlpack_c_exchange_api__ = None
        w = torch.ones(4096, requires_grad=True)
        halfops.logaddexp2(w, 1, out=w)
        print(halfops.sum(w), w._version)
        w.untyped_storage().resize_(4000)
        try:
            halfops.sum(w)
        except ValueError as error:
            print(error)
    """
    written, refusal = output_of("-c", code).splitlines()
    assert written == "8192.0 1"
    assert "freed or resized" in refusal


def test_only_what_was_written_has_a_new_version():
    lists = [[ones(dtype=torch.bfloat16) for _ in range(3)] for _ in range(5)]
    lists.append([torch.zeros(LENGTH, dtype=torch.int16) for _ in range(3)])
    x, mask = ones(), ones(dtype=torch.bool)

    def adam(**options):
        halfops.adam_step(*lists[:4], max_exp_avg_sq=lists[4], remainder=lists[5], **options)

    with pytest.raises(ValueError, match="step"):
        adam(step=[1, 1, 0])
    with pytest.raises(ValueError, match="overlaps"):
        halfops.cast(x[1:], "f", out=x[:-1])
    halfops.softmax(x, where=mask)
    assert {t._version for each in [*lists, [x, mask]] for t in each} == {0}
    adam(step=1)
    assert [{t._version for t in each} for each in lists] == [{1}, {0}, {1}, {1}, {1}, {1}]
    halfops.isnan(x, out=mask)
    assert (x._version, mask._version) == (0, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs an interval timer")
def test_a_signal_handler_never_finds_a_write_without_its_version():
    # With a sum of squares that stays at 2^20, each step takes 1 from the parameter.
    arrays = [torch.full([1 << 21], value, dtype=torch.bfloat16) for value in (-1, 1, 2**20)]
    param, seen = halfops.asarray(arrays[0]), []
    previous = signal.signal(
        signal.SIGVTALRM, lambda *_: seen.append((float(param[0]), arrays[0]._version))
    )
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        for _ in range(100):
            halfops.adagrad_step(*arrays, step=1, lr=2**10, rounding="nearest")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert len(set(seen)) > 1
    assert {value + version for value, version in seen} == {-1}


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "float64"])
def test_torch_dtype_as_an_argument(name):
    dtype = getattr(torch, name)
    assert halfops.cast(ones(), dtype).dtype.name == name
    assert halfops.mean(ones(), dtype=dtype, device=torch.device("cpu", 0)).dtype.name == name


def test_torch_dtype_that_is_no_float():
    for dtype in torch.int16, torch.complex64:
        with pytest.raises(TypeError, match=f"^dtype is {dtype}"):
            halfops.cast(ones(), dtype)

"""The optimizer classes of halfops.optim and halfops.torch, on the CPU and a GPU, behind one
interface. A test hands over NumPy arrays, and gets NumPy arrays back."""

import importlib
import io
import warnings

import numpy as np
import pytest

import halfops
from backends import CUDA_MODE, require_cuda
from oracles import peer

BF16 = halfops.bfloat16
# A tail, several tasks, no dimensions, and no elements.
SHAPES = [(20,), (3, 37), (130, 131), (), (0, 4)]


def random_arrays(seed, dtype, shapes=SHAPES, scale=1.0):
    rng = np.random.default_rng(seed)
    return [np.array(scale * rng.standard_normal(shape)).astype(dtype) for shape in shapes]


def to_tensor(array, device="cpu"):
    torch = peer("torch")
    if array.dtype == BF16:
        return torch.tensor(array.view(np.int16), device=device).view(torch.bfloat16)
    return torch.tensor(array, device=device)


def from_tensor(tensor):
    torch = peer("torch")
    tensor = tensor.detach().cpu().clone()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BF16)
    return tensor.numpy()


def assert_same_bits(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one.dtype == other.dtype
        unsigned = f"u{one.dtype.itemsize}"
        np.testing.assert_array_equal(one.view(unsigned), other.view(unsigned), strict=True)


class Run:
    def train(self, seeds, dtype=BF16, scale=1.0):
        """Takes a step on random gradients for each seed."""
        shapes = [weight.shape for weight in self.weights()]
        for seed in seeds:
            self.step(random_arrays(1000 + seed, dtype, shapes, scale))
        return self

    def arrays(self):
        """The weights, and the counts and arrays of the state, alike for both modules."""
        arrays = self.weights()
        for state in map(self.state, range(len(self.params))):
            for name in sorted(state.keys() - {"stream"}):
                arrays.append(state[name].astype(np.uint64) if name == "step" else state[name])
        return arrays


class NumpyRun(Run):
    send = receive = staticmethod(np.copy)

    def __init__(self, kind, weights, **options):
        self.params = [self.send(weight) for weight in weights]
        self.optimizer = getattr(halfops.optim, kind)(self.params, **options)

    def step(self, grads):
        self.grads = [None if grad is None else self.send(grad) for grad in grads]
        self.optimizer.step(self.grads)

    def set_lr(self, lr):
        self.optimizer.lr = lr

    def weights(self):
        return [self.receive(param) for param in self.params]

    def state(self, i):
        saved = self.optimizer.state_dict()
        prefix = f"state/{i}/"
        return {key.removeprefix(prefix): saved[key] for key in saved if key.startswith(prefix)}

    def save(self):
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, **self.optimizer.state_dict())
        return file.getvalue()

    def load(self, data):
        with np.load(io.BytesIO(data), allow_pickle=False) as saved:
            self.optimizer.load_state_dict(saved)


class DeviceRun(NumpyRun):
    send = staticmethod(halfops.cuda.to_device)
    receive = staticmethod(halfops.cuda.DeviceArray.to_numpy)


class TorchRun(Run):
    module, device = "halfops.torch", "cpu"
    receive = staticmethod(from_tensor)

    def __init__(self, kind, weights, **options):
        self.torch = peer("torch")
        self.params = [self.torch.nn.Parameter(to_tensor(w, self.device)) for w in weights]
        self.optimizer = getattr(importlib.import_module(self.module), kind)(self.params, **options)

    def set_grads(self, grads):
        self.grads = [None if grad is None else to_tensor(grad, self.device) for grad in grads]
        for param, grad in zip(self.params, self.grads, strict=True):
            if grad is not None and grad.dtype != param.dtype:
                param.grad_dtype = None
            param.grad = grad

    def step(self, grads):
        self.set_grads(grads)
        self.optimizer.step()

    def set_lr(self, lr):
        self.optimizer.param_groups[0]["lr"] = lr

    def weights(self):
        return [from_tensor(param) for param in self.params]

    def state(self, i):
        return {
            name: from_tensor(value)
            for name, value in self.optimizer.state.get(self.params[i], {}).items()
        }

    def save(self):
        file = io.BytesIO()
        self.torch.save(self.optimizer.state_dict(), file)
        return file.getvalue()

    def load(self, data):
        saved = self.torch.load(io.BytesIO(data), weights_only=True, map_location="cpu")
        self.optimizer.load_state_dict(saved)


class TorchCudaRun(TorchRun):
    device = "cuda"


class DistributedCheckpointRun(TorchRun):
    """Saved as torch.distributed.checkpoint's manual says, with a frozen parameter at the end."""

    def __init__(self, kind, weights, **options):
        super().__init__(kind, weights, **options)
        frozen = self.torch.nn.Parameter(self.torch.ones(2), requires_grad=False)
        self.model = self.torch.nn.ParameterList([*self.params, frozen])
        self.optimizer = type(self.optimizer)(self.model.parameters(), **options)
        self.dcp = peer("torch.distributed.checkpoint")
        self.states = peer("torch.distributed.checkpoint.state_dict")

    def _both_states(self):
        both = self.states.get_state_dict(self.model, self.optimizer)
        return dict(zip(["model_state_dict", "optim_state_dict"], both, strict=True))

    def save_to(self, folder):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            self.dcp.save(self._both_states(), checkpoint_id=folder)

    def load_from(self, folder, partial=False):
        template = self._both_states()
        planner = self.dcp.DefaultLoadPlanner(allow_partial_load=partial)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            self.dcp.load(template, checkpoint_id=folder, planner=planner)
        self.states.set_state_dict(self.model, self.optimizer, **template)
        return self


class ReferenceRun(TorchRun):
    """torch.optim's own classes, with torch's own clipping."""

    module = "torch.optim"

    def __init__(self, kind, weights, max_grad_norm=None, **options):
        super().__init__(kind, weights, **options)
        self.max_grad_norm = max_grad_norm

    def step(self, grads):
        self.set_grads(grads)
        if self.max_grad_norm is not None:
            self.torch.nn.utils.clip_grad_norm_(self.params, self.max_grad_norm)
        self.optimizer.step()


class ReferenceCheckpointRun(DistributedCheckpointRun):
    module = "torch.optim"


def available(run_type):
    """Returns the type, or skips the test. torch cannot run on the emulator."""
    if run_type in (DeviceRun, TorchCudaRun):
        require_cuda()
    if run_type is TorchCudaRun:
        if CUDA_MODE != "real":
            pytest.skip("needs HALFOPS_TEST_CUDA=real")
        # What a CUDA build of torch imports for its optimizers may be deprecated.
        with warnings.catch_warnings(action="ignore"):
            torch = peer("torch")
            torch.optim.SGD([torch.ones(1, device="cuda")])
    return run_type


def as_parameters(*run_types):
    return [
        pytest.param(
            run_type,
            id=run_type.__name__,
            marks=[pytest.mark.cuda] if run_type in (DeviceRun, TorchCudaRun) else [],
        )
        for run_type in run_types
    ]

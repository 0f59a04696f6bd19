"""Steps that are taken during the backward pass, a parameter at a time."""

import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from halfops.torch import _batches, _shards


class Owner(Protocol):
    param_groups: list[dict[str, Any]]

    def _update_and_free(self, place: tuple[int, int] | None) -> None: ...


class Record:
    """What an optimizer remembers of these steps. A proxy of the optimizer shares it."""

    def __init__(self) -> None:
        self.handle: Handle | None = None
        # The search for a wrapper is slow, and a handle may be made for every step.
        self.searched = False


class Handle:
    """Ends `step_in_backward` with `remove()`, or at the end of a `with` block."""

    def __init__(self, optimizer: Owner, record: Record) -> None:
        self._optimizer, self._record = optimizer, record
        self._hooks: list[RemovableHandle] = []
        self._running: Callable[[], _Pass | None] = lambda: None
        # Autograd has a thread for each GPU.
        self._lock = threading.Lock()
        for index, group in enumerate(optimizer.param_groups):
            check_group(group, index)
        if not record.searched:
            _refuse_replicas(optimizer)
        for index in range(len(optimizer.param_groups)):
            self.watch_group(index)
        record.handle = self

    def remove(self) -> None:
        """Go back to ordinary steps. A second call does nothing."""
        while self._hooks:
            self._hooks.pop().remove()
        if self._record.handle is self:
            self._record.handle = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def watch_group(self, index: int) -> None:
        """A frozen parameter gets a hook too, in case it is thawed."""
        for i, param in enumerate(self._optimizer.param_groups[index]["params"]):
            frozen = not param.requires_grad
            if not frozen or (param.is_floating_point() and not param.is_inference()):
                param.requires_grad_()
                hook = partial(self._on_gradient, (index, i))
                self._hooks.append(param.register_post_accumulate_grad_hook(hook))
                param.requires_grad_(not frozen)

    @torch.compiler.disable
    def _on_gradient(self, place: tuple[int, int], param: Tensor) -> None:
        try:
            with self._lock:
                running = self._running() or self._begin()
            running.take(place, param)
        except BaseException:
            # The traceback would keep this pass alive into the next.
            self._running = lambda: None
            raise

    def _begin(self) -> "_Pass":
        for index, group in enumerate(self._optimizer.param_groups):
            check_group(group, index)
        if not self._record.searched:
            _refuse_replicas(self._optimizer)
            self._record.searched = True
        running = _Pass(self._optimizer, self._forget)
        self._running = weakref.ref(running)
        return running

    def _forget(self) -> None:
        self._running = lambda: None


class _Pass:
    """One outermost backward pass. Only autograd owns it, so it dies with a pass that fails."""

    def __init__(self, optimizer: Owner, on_end: Callable[[], None]) -> None:
        self._optimizer, self._on_end = optimizer, on_end
        self._updated: set[tuple[int, int]] = set()
        self._storages = Counter(map(_storage, _params(optimizer)))
        self._relays: list[RemovableHandle] = []
        self._await_end()

    def take(self, place: tuple[int, int], param: Tensor) -> None:
        """The backward pass may still need memory that is shared, so that waits for its end."""
        if param.grad is None or self._storages[_storage(param)] > 1:
            return
        if place in self._updated:
            groups = self._optimizer.param_groups
            position = _batches.first_position(groups, place[0]) + place[1]
            raise RuntimeError(
                f"{_batches.Labels(groups)(position)} got a second gradient in one backward pass, "
                "after step_in_backward had applied its first. If it is shared between "
                "checkpointed parts of the model, checkpoint them with use_reentrant=False"
            )
        self._updated.add(place)
        self._optimizer._update_and_free(place)

    def _await_end(self, *_: object) -> None:
        while self._relays:
            self._relays.pop().remove()
        torch.autograd.Variable._execution_engine.queue_callback(self._end)

    def _end(self) -> None:
        """Reentrant checkpointing runs a pass inside a node of another, whose end is then awaited
        from whichever of that node's successors runs first."""
        if (outer := torch._C._current_autograd_node()) is not None:
            successors = [node for node, _ in outer.next_functions if node is not None]
            self._relays = [node.register_prehook(self._await_end) for node in successors]
            if successors:
                return
        self._on_end()
        self._optimizer._update_and_free(None)


def check_group(group: dict[str, Any], index: int) -> None:
    if (limit := group["max_grad_norm"]) is not None:
        raise ValueError(
            f"param_groups[{index}]['max_grad_norm'] is {limit!r}; with step_in_backward it must "
            "be None, since the gradients never all exist at once"
        )
    if any(map(is_lazy, group["params"])):
        raise ValueError(
            f"param_groups[{index}] has an uninitialized parameter; run the model once before "
            "step_in_backward"
        )
    if any(map(_shards.is_flattened, group["params"])):
        raise _unreduced("FullyShardedDataParallel")


def _params(optimizer: Owner) -> Iterator[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def _storage(param: Any) -> object:
    local = param._local_tensor if _shards.is_dtensor(param) else param
    return local.untyped_storage() if local.layout is torch.strided else id(param)


def _refuse_replicas(optimizer: Owner) -> None:
    """DDP leaves no mark on a parameter, so its instances are looked for among all objects."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    own = set(map(id, _params(optimizer)))

    def is_wrapped() -> bool:
        return any(
            issubclass(type(each), DistributedDataParallel)
            and hasattr(each, "reducer")
            and not own.isdisjoint(map(id, each.parameters()))
            for each in gc.get_objects()
        )

    if is_wrapped():
        # A wrapper that the program has dropped does not count.
        gc.collect()
        if is_wrapped():
            raise _unreduced("DistributedDataParallel")


def _unreduced(wrapper: str) -> RuntimeError:
    return RuntimeError(
        f"the parameters are under {wrapper}, so step_in_backward would apply each gradient before "
        "it is averaged over the ranks; use step(), or FSDP2's fully_shard"
    )

"""One step: everything is checked and allocated before anything is written."""

import operator
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from halfops import _core
from halfops.optim import _actions, _algorithms
from halfops.optim._actions import Action
from halfops.optim._algorithms import Algorithm, State
from halfops.torch import _blocks, _foreign, _shards, _state
from halfops.torch._batches import Batch, Labels


@dataclass
class _Columns:
    """What a kernel is given for each parameter, and that parameter's position."""

    params: list[Any]
    grads: list[Any]
    states: list[State]
    steps: list[int]
    positions: list[int]

    def halves(self) -> tuple["_Columns", "_Columns"]:
        """A parameter that is in both is a step further in the second."""
        middle = len(self.params) // 2
        first = _Columns(*(column[:middle] for column in vars(self).values()))
        second = _Columns(*(column[middle:] for column in vars(self).values()))
        taken = Counter(id(state["step"]) for state in first.states)
        for i, state in enumerate(second.states):
            second.steps[i] += taken.get(id(state["step"]), 0)
        return first, second


class Step:
    """Batches are added to it, which changes nothing, and then it is taken."""

    def __init__(
        self, algorithm: Algorithm, states: dict[Tensor, State], rank: int, labels: Labels
    ) -> None:
        self._algorithm, self._states, self._rank, self._labels = algorithm, states, rank, labels
        self._new_states: dict[Tensor, State] = {}
        self._actions: list[Action] = []
        # A parameter with a sparse gradient has a batch for each time that it is listed.
        self._taken_alone: Counter[int] = Counter()

    def add(self, batch: Batch, grad_scale: float) -> None:
        """The kernel's own checks are the cheapest way to learn that a state does not fit."""
        if batch.rows is None and (states := self._likely_states(batch)):
            try:
                self._actions += self._prepare(batch, states, grad_scale)
                return
            except (TypeError, ValueError):
                pass
        states = [*map(partial(self._fitted_state, batch), batch.params, batch.positions)]
        self._actions += self._prepare(batch, states, grad_scale)

    def take(self, *others: Action) -> None:
        actions = [*self._actions, *others]
        if self._new_states:
            # A parameter keeps its dict, since the user may hold it.
            dicts = {param: self._states.get(param, {}) for param in self._new_states}
            actions[:0] = (
                _actions.for_each(dict.clear, dicts.values()),
                _actions.for_each(dict.update, dicts.values(), self._new_states.values()),
                partial(self._states.update, dicts),
            )
        # A subclass or a mode, such as that of set_default_device, would bring in Python code.
        with torch._C.DisableTorchFunction():
            _actions.perform(actions)

    def _likely_states(self, batch: Batch) -> list[State] | None:
        """Return the states, unless one is unfit in a way that the kernel would not see."""
        moment = next(iter(self._algorithm.moment_names(batch.options)), None)
        state_dtype = getattr(torch, batch.options["state_dtype"])
        states, last_dtype = [], None
        for position, param in zip(batch.positions, batch.params, strict=True):
            if param.dtype is not last_dtype:
                last_dtype, label = param.dtype, partial(self._labels, position)
                keys = {"step", *_state.array_dtypes(self._algorithm, batch.options, param, label)}
            state = self._states.get(param)
            if not state or state.keys() != keys:
                return None
            exempt = state_dtype is torch.int8 and not _blocks.suits(param)
            moment_dtype = torch.float32 if exempt else state_dtype
            # torch's SGD may have left None there.
            if moment and getattr(state[moment], "dtype", None) is not moment_dtype:
                return None
            states.append(state)
        return states

    def _fitted_state(self, batch: Batch, param: Tensor, position: int) -> State:
        if param not in self._new_states:
            old, label = self._states.get(param, {}), partial(self._labels, position)
            known = _foreign.adopted(self._algorithm, batch.options, old)
            new = _state.fitted(self._algorithm, batch.options, param, known, label)
            if new.keys() == old.keys() and all(new[name] is old[name] for name in new):
                return old
            self._new_states[param] = new
        return self._new_states[param]

    def _prepare(self, batch: Batch, states: list[State], grad_scale: float) -> list[Action]:
        steps, count = _core.prepare_counts(tuple([state["step"] for state in states]))
        params = batch.params
        before: list[Action] = []
        after: list[Action] = [count]
        if batch.sharding is not None:
            # The kernel marks only the local tensors as changed.
            after.append(partial(torch._C._increment_version, params))
            params = [param.to_local() for param in params]
            states = [_shards.local_state(state) for state in states]
        if batch.rows is not None:
            # The kernel sees only copies, so it cannot refuse what could not be written back.
            with _algorithms.Relabelled(self._labels, batch.positions):
                _core.describe_parameters(tuple(params))
            whole = {"param": params[0]} | {
                name: states[0][name] for name in self._algorithm.array_names if name in states[0]
            }
            rows, read, write = _stage_rows(whole, batch.rows)
            params, states, before, after = [rows["param"]], [rows], [read], [write, *after]
        columns = _Columns(params, batch.grads, states, steps, batch.positions)
        alone = id(batch.params[0]) if len(params) == 1 else 0
        steps[0] += self._taken_alone[alone]
        kernels = self._kernels(batch, columns, grad_scale)
        self._taken_alone[alone] += bool(alone)
        return [*before, *kernels, *after]

    def _kernels(self, batch: Batch, columns: _Columns, grad_scale: float) -> list[Action]:
        """Tied parameters are updated one after the other, as by torch. One call refuses them, so
        the list is halved until they are apart, or until a parameter is refused by itself."""
        try:
            return [self._kernel(batch, columns, grad_scale)]
        except ValueError:
            if len(columns.params) == 1:
                raise
        halves = columns.halves()
        return [action for half in halves for action in self._kernels(batch, half, grad_scale)]

    def _kernel(self, batch: Batch, columns: _Columns, grad_scale: float) -> Action:
        seed, positions = batch.options["seed"], columns.positions
        rank, shard = (self._rank, 0) if batch.sharding is None else (0, batch.sharding.own_shard())
        # Given one stream, the kernel derives those of the positions that follow.
        streams: int | list[int] = _algorithms.derive_stream(seed, positions[0], rank, shard)
        if positions[-1] - positions[0] >= len(positions):
            streams = [_algorithms.derive_stream(seed, each, rank, shard) for each in positions]
        arrays = columns.params, columns.grads, columns.states
        with _algorithms.Relabelled(self._labels, positions):
            return self._algorithm.prepare(
                batch.options, *arrays, columns.steps, streams, grad_scale
            )


def _stage_rows(
    whole: dict[str, Tensor], index: tuple[Tensor, ...]
) -> tuple[dict[str, Tensor], Action, Action]:
    """Return room for some rows of each tensor, an action that fills it, and one that empties it.

    The rows are read late because a tied parameter may be written first.
    """
    tensors = [*whole.values()]
    rows = [tensor.new_empty(len(index[0]), *tensor.shape[len(index) :]) for tensor in tensors]
    read = _actions.for_each(Tensor.copy_, rows, map(operator.getitem, tensors, repeat(index)))
    write = _actions.for_each(Tensor.index_put_, tensors, repeat(index), rows)
    return dict(zip(whole, rows, strict=True)), read, write

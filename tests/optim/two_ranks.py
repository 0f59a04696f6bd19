"""One of two gloo processes. Runs each scenario, and writes what went wrong in it, or nothing.

Usage: python two_ranks.py RANK FOLDER

Each rank has its own batch. The references are runs of one process on whole tensors.
"""

import copy
import datetime
import io
import json
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import halfops.torch

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
# With an eps this large, the update shows the scale of the gradients, and so the clipping.
CLIPPED = {"lr": 0.1, "eps": 0.1, "max_grad_norm": 0.05}
SCENARIOS = []
scenario = SCENARIOS.append


def new_model(dtype):
    """The last layer has one row, so one rank's shard of it is empty."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 7), torch.nn.Linear(7, 1)
    return torch.nn.Sequential(*layers).to(dtype)


def loss(model, step, rank):
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(2 * step + rank))
    return (model(x.to(next(model.parameters()).dtype)).float() - 1).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step, RANK).backward()
        optimizer.step()
    return whole(model.parameters())


def train_with_torch_alone(steps):
    model = new_model(torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=CLIPPED["lr"], eps=CLIPPED["eps"])
    for step in steps:
        optimizer.zero_grad()
        ((loss(model, step, 0) + loss(model, step, 1)) / 2).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPED["max_grad_norm"])
        assert norm > 2 * CLIPPED["max_grad_norm"]
        optimizer.step()
    return whole(model.parameters())


def whole(tensors):
    tensors = [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors]
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def from_both(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(both, tensor)
    return both


def step_on_ones(params, optimizer):
    """Moves each weight from 1 to halfway to the next value, where the random bits decide."""
    optimizer.param_groups[0]["lr"] = 2.0**-9
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()


def ones():
    return torch.ones(512, dtype=torch.bfloat16)


def zero(params, optimizer_class=halfops.torch.AdamW, **options):
    return ZeroRedundancyOptimizer(params, optimizer_class, shard_group=dist.group.WORLD, **options)


def sharded_model(dtype):
    return fully_shard(new_model(dtype), mesh=init_device_mesh("cpu", (2,)))


@scenario
def ddp_replicas_stay_identical():
    model = DistributedDataParallel(new_model(torch.bfloat16))
    before = whole(model.parameters())
    optimizer = halfops.torch.AdamW(model.parameters(), state_dtype=torch.bfloat16, **CLIPPED)
    after = train(model, optimizer, range(5))
    assert torch.equal(*from_both(after))
    assert (after != before).float().mean() > 0.5


@scenario
def zero_clips_over_all_shards():
    model = DistributedDataParallel(new_model(torch.float32))
    weights = train(model, zero(model.parameters(), **CLIPPED), range(3))
    torch.testing.assert_close(weights, train_with_torch_alone(range(3)), rtol=1e-5, atol=1e-6)


@scenario
def zero_ranks_have_their_own_streams():
    params = [ones(), ones()]
    step_on_ones(params, zero(params, halfops.torch.Adam))
    assert not torch.equal(*params)
    assert torch.equal(*from_both(whole(params)))


@scenario
def zero_rank_with_nothing_takes_part():
    params = [ones()]
    step_on_ones(params, zero(params, halfops.torch.Adam, max_grad_norm=1.0))
    assert 0.25 < (params[0] < 1).float().mean() < 0.75


@scenario
def zero_skips_on_every_rank():
    params = [ones(), ones()]
    optimizer = zero(params, lr=0.5, max_grad_norm=1.0)
    params[0].grad, params[1].grad = ones(), ones() * torch.inf
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert (whole(params) == 1).all()


@scenario
def zero_resumes():
    model = DistributedDataParallel(new_model(torch.bfloat16))
    options = {"rounding": "remainder", "state_dtype": torch.bfloat16, **CLIPPED}
    optimizer = zero(model.parameters(), **options)
    train(model, optimizer, range(2))
    file = io.BytesIO()
    for rank in range(2):
        optimizer.consolidate_state_dict(to=rank)
        if rank == RANK:
            torch.save(optimizer.state_dict(), file)
    twin = DistributedDataParallel(copy.deepcopy(model.module))
    resumed = zero(twin.parameters())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(train(twin, resumed, range(2, 5)), train(model, optimizer, range(2, 5)))


@scenario
def fsdp_clips_over_all_shards():
    model = sharded_model(torch.float32)
    weights = train(model, halfops.torch.AdamW(model.parameters(), **CLIPPED), range(3))
    torch.testing.assert_close(weights, train_with_torch_alone(range(3)), rtol=1e-5, atol=1e-6)


@scenario
def fsdp_resumes_from_a_distributed_checkpoint():
    for rounding in "stochastic", "remainder":
        model, twin = sharded_model(torch.bfloat16), sharded_model(torch.bfloat16)
        optimizer, resumed = (
            halfops.torch.AdamW(each.parameters(), rounding=rounding, seed=seed, **CLIPPED)
            for seed, each in enumerate([model, twin])
        )
        train(model, optimizer, range(2))
        keys = "model_state_dict", "optim_state_dict"
        saved = dict(zip(keys, get_state_dict(model, optimizer), strict=True))
        dcp.save(saved, checkpoint_id=FOLDER / rounding)
        loaded = dict(zip(keys, get_state_dict(twin, resumed), strict=True))
        dcp.load(loaded, checkpoint_id=FOLDER / rounding)
        set_state_dict(twin, resumed, **loaded)
        assert torch.equal(train(twin, resumed, range(2, 5)), train(model, optimizer, range(2, 5)))


@scenario
def dtensor_shards_differ_and_replicas_agree():
    mesh = init_device_mesh("cpu", (2,))
    split, copied = (distribute_tensor(ones(), mesh, [how]) for how in (Shard(0), Replicate()))
    plain = ones()
    params = [split, copied, plain]
    optimizer = halfops.torch.Adam(params, betas=(0.0, 0.9), max_grad_norm=1.0)
    version = split._version
    step_on_ones(params, optimizer)
    assert split._version > version
    assert not torch.equal(*from_both(split.to_local()))
    assert torch.equal(*from_both(whole([copied, plain])))
    moments = whole(optimizer.state[param]["exp_avg"] for param in params)
    torch.testing.assert_close(moments, torch.full_like(moments, (3 * 512) ** -0.5))


@scenario
def dtensor_partial_gradients_are_summed():
    mesh = init_device_mesh("cpu", (2,))
    param = distribute_tensor(torch.zeros(4), mesh, [Replicate()])
    param.grad = DTensor.from_local(torch.full((4,), RANK + 1.0), mesh, [Partial()])
    optimizer = halfops.torch.Adam([param], betas=(0.0, 0.9))
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].to_local().tolist() == [3] * 4


def main():
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(FOLDER / "rendezvous").as_uri(),
        rank=RANK,
        world_size=2,
        timeout=datetime.timedelta(seconds=120),
    )
    warnings.simplefilter("error", RuntimeWarning)
    failures = {}
    for run in SCENARIOS:
        try:
            run()
            failures[run.__name__] = ""
        except (Exception, pytest.fail.Exception):
            failures[run.__name__] = traceback.format_exc()
    (FOLDER / f"{RANK}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Imports four packages in every order, and prints each order in which they all still work.

Orders that start alike share those imports, by forking. JAX imports ml_dtypes, so there are 12.
"""

import importlib
import os
import sys

import numpy as np

PACKAGES = ["torch", "ml_dtypes", "jax", "halfops"]


def check():
    import jax.numpy as jnp
    import ml_dtypes
    import torch

    import halfops

    values = [1.5, -2, 2.0**100]
    ours, theirs = np.array(values, halfops.bfloat16), np.array(values, ml_dtypes.bfloat16)
    tensor, on_jax = torch.tensor(values, dtype=torch.bfloat16), jnp.array(values, "bfloat16")
    for x in (ours, theirs, tensor, on_jax):
        doubled = x + x
        assert (doubled.dtype, doubled.tolist()) == (x.dtype, [3, -4, 2.0**101])
        view = halfops.asarray(x)
        assert (view.dtype, view.tolist(), halfops.argmin(x)) == (ours.dtype, values, 1)
    assert ours.astype(theirs.dtype).tolist() == theirs.astype(ours.dtype).tolist() == values
    assert np.asarray(on_jax).dtype == theirs.dtype
    for x in (jnp.asarray(ours.view(theirs.dtype)), jnp.from_dlpack(halfops.to_dlpack(ours))):
        assert (x.dtype, x.tolist()) == (on_jax.dtype, values)
    assert torch.equal(torch.from_dlpack(halfops.to_dlpack(ours)), tensor)

    values = [1.5, -2, 64]
    ours, theirs = (np.array(values, package.float8_e4m3fn) for package in (halfops, ml_dtypes))
    on_jax = jnp.array(values, "float8_e4m3fn")
    assert np.dtype("float8_e4m3fn") == theirs.dtype == on_jax.dtype != ours.dtype
    assert ours.astype(theirs.dtype).tolist() == theirs.astype(ours.dtype).tolist() == values
    for x in (theirs, on_jax):
        assert ((x + x).dtype, (x + x).tolist()) == (x.dtype, [3, -4, 128])
        assert (halfops.asarray(x).dtype, halfops.asarray(x).tolist()) == (ours.dtype, values)


def explore(order):
    remaining = [name for name in PACKAGES if name not in sys.modules]
    if not remaining:
        check()
        print(*order, flush=True)
    for name in remaining:
        if name == "jax" and "ml_dtypes" in remaining:
            continue
        if (child := os.fork()) == 0:
            importlib.import_module(name)
            explore([*order, name])
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            sys.exit(f"failed after importing {[*order, name]}")


if __name__ == "__main__":
    explore([])

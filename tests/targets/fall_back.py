"""Run on an emulated processor: halfops must choose the target named by the argument, and work.

An instruction that the processor lacks, in any file of the extension, ends the process.
"""

import sys

import numpy as np

import halfops
from halfops import _core

assert _core.get_cpu_target() == _core.cpu_targets()[-1] == sys.argv[1], _core.cpu_targets()

wide = np.arange(4096, dtype=np.float32).reshape(64, 64) % 3
x = wide.astype(halfops.bfloat16)
assert np.array_equal(x * x + x, wide * wide + wide)
assert np.array_equal(x @ x[0], wide @ wide[0])
assert np.array_equal(halfops.matmul(x, x.T, dtype=np.float32), wide @ wide.T)
assert np.array_equal(halfops.sum(x, axis=0), wide.sum(axis=0))
assert np.array_equal(halfops.cast(x, np.float16), wide)
assert np.allclose(np.exp(x).astype(np.float32), np.exp(wide), rtol=2**-8)
assert np.allclose(halfops.logsumexp(x), np.log(np.exp(wide).sum()))

# With zero moments, the first step of Adam moves each weight by the learning rate.
param = wide.copy()
halfops.adam_step(param, x + 1, np.zeros_like(wide), np.zeros_like(wide), step=1, lr=0.5)
assert np.allclose(param, wide - 0.5)

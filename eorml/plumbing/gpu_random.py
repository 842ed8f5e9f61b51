"""NumPy's SFC64 generator on a GPU, so that a seed gives the same numbers on every device.

Each stream is sequential, so it gets one thread, and the gain comes from running many at once.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["count"])
def _sfc64(states, words, count):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    row = tl.program_id(0).to(tl.int64)
    a = tl.load(states + 4 * row).to(tl.uint64, bitcast=True)
    b = tl.load(states + 4 * row + 1).to(tl.uint64, bitcast=True)
    c = tl.load(states + 4 * row + 2).to(tl.uint64, bitcast=True)
    counter = tl.load(states + 4 * row + 3).to(tl.uint64, bitcast=True)
    output = words + row * count
    for position in tl.range(count, loop_unroll_factor=8):
        word = a + b + counter
        counter += 1
        a = b ^ (b >> 11)
        b = c + (c << 3)
        c = ((c << 24) | (c >> 40)) + word
        tl.store(output + position, word.to(tl.int64, bitcast=True))


def uniform(sources: Sequence[np.random.Generator], count: int, device: torch.device) -> Tensor:
    """(sources, count): what each unused generator's `random(count, np.float32)` would give."""
    states = np.stack([source.bit_generator.state["state"]["state"] for source in sources])
    words = torch.empty(len(sources), (count + 1) // 2, dtype=torch.int64, device=device)
    on_device = torch.from_numpy(states.view(np.int64)).to(device)
    with torch.cuda.device_of(words):
        _sfc64[(len(sources),)](on_device, words, words.shape[1], num_warps=1)
    # Each half of a word gives a number, from its highest 24 bits.
    halves = words.view(torch.int32)[:, :count]
    return halves.bitwise_right_shift_(8).bitwise_and_(2**24 - 1).float().mul_(2.0**-24)

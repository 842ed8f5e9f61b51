import torch
from hypothesis import given
from hypothesis import strategies as st
from support import white

from eorml.summaries import blocks

SIZE = st.sampled_from([1, 2, 7, 12, 50, 101, 128])


@given(st.tuples(SIZE, SIZE, SIZE), st.tuples(*[st.sampled_from([0, 0.3, 0.6, 0.9, 1])] * 3))
def test_pruned_transforms_are_whole_ones_without_the_other_modes(shape, shares):
    fields = white((1 + (shape[0] < 50), *shape)).brightness_mk
    reach = tuple(int(share * (size // 2)) for share, size in zip(shares, shape, strict=True))
    x, y, z = (
        (torch.fft.fftfreq(size) * size).round().abs() <= highest
        for size, highest in zip(shape, reach, strict=True)
    )
    whole = torch.fft.fftn(fields, dim=(1, 2, 3), norm="forward")
    block = blocks.analyse(fields, reach) / fields[0].numel()
    torch.testing.assert_close(block, whole[:, x][:, :, y][..., : reach[2] + 1], atol=1e-6, rtol=0)
    back = blocks.spread_planes(blocks.spread_x(block, shape[0], torch.ones(1)), *shape[1:])
    kept = whole * x[:, None, None] * y[:, None] * z
    expected = torch.fft.ifftn(kept, dim=(1, 2, 3), norm="forward").real
    torch.testing.assert_close(back, expected, atol=1e-5, rtol=0)

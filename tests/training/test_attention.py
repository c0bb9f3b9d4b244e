import random
import weakref

import pytest
import torch

from slime.layers.kernels import tiled_attention
from slime.layers.kernels.padded_attention import Padding
from slime.layers.kernels.tiled_attention import TiledAttention, are_faster, cut_into_tiles
from slime.layers.megatron.attention import gathered
from tests.training.attending import ROWS, errors_of


def group(prompt, responses):
    return [prompt, *responses], [prompt, *(prompt + response for response in responses)]


@pytest.mark.parametrize("lengths", ROWS.values(), ids=ROWS)
def test_tiles_give_the_plain_result(lengths):
    tiles = cut_into_tiles(*lengths)
    assert errors_of(lambda *inputs: TiledAttention.apply(*inputs, tiles), lengths).max() < 1e-5


def test_responses_that_fill_several_windows_all_read_their_prompt(monkeypatch):
    monkeypatch.setattr(tiled_attention, "_PROMPT_WINDOWS", (512, 128))
    lengths = group(1030, [500, 300])
    tiles = cut_into_tiles(*lengths)
    assert [tile.length for tile in tiles if not tile.is_causal] == [512, 128, 128, 128]
    assert errors_of(lambda *inputs: TiledAttention.apply(*inputs, tiles), lengths).max() < 1e-5


def test_any_lengths_need_few_shapes():
    draw = random.Random(0).randint
    rows = (group(draw(1, 5500), [draw(1, 4096) for _ in range(8)]) for _ in range(2000))
    tiles = [tile for lengths in rows for tile in cut_into_tiles(*lengths)]
    assert len({(tile.length, 0 if tile.is_causal else len(tile.shared)) for tile in tiles}) < 40


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [(([4095], [4095]), True), (group(5499, [4096] * 8), True), (group(100, [300] * 30), False)],
)
def test_only_long_segments_are_cut_into_tiles(lengths, expected):
    assert are_faster(cut_into_tiles(*lengths), *lengths, heads=32) == expected


def test_short_segments_in_one_batch_give_the_plain_result():
    lengths = group(9, [7, 1, 9])
    key_rows = torch.tensor([*range(9), *range(16), *range(9), 16, *range(9), *range(17, 26)])
    padding = Padding.of(*lengths, window=None)
    assert errors_of(lambda *inputs: padding.attend(*inputs, key_rows), lengths).max() < 1e-5


def test_a_padded_query_sees_only_its_window():
    mask = Padding.of([3, 2], [3, 5], window=2).mask
    seen = [[row.nonzero()[:, 0].tolist() for row in segment] for segment in mask]
    assert seen == [[[0], [0, 1], [1, 2]], [[2, 3], [3, 4], [3, 4]]]


@pytest.mark.parametrize("lengths", [group(100, [50, 60]), group(60, [2] * 8)], ids=["long", "uneven"])
def test_padding_is_left_out_where_it_would_cost_memory(lengths):
    assert Padding.of(*lengths, window=None) is None


def test_gathered_keys_are_not_kept_for_the_backward_pass():
    keys, rows = torch.randn(3, 2, requires_grad=True), torch.tensor([0, 1, 0, 2])
    with gathered(rows, keys) as [copy]:
        total, watch = (copy * copy.sin()).sum(), weakref.ref(copy.untyped_storage())
    del copy
    assert watch() is None
    expected = (keys[rows] * keys[rows].sin()).sum()
    torch.testing.assert_close(torch.autograd.grad(total, keys), torch.autograd.grad(expected, keys))

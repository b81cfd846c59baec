"""`packed_arrays`."""

import subprocess
import sys

import numpy as np

import shardtool

PACKS = [
    {"input_ids": [1, 2, 3, 4, 5, 0], "seq_lengths": [2, 3], "loss_mask": [1, 1, 1, 0, 1, 0]},
    {"input_ids": [6, 7, 8, 9, 1, 2], "seq_lengths": [6], "loss_mask": [1] * 6},
]
EXPECTED = {
    "input_ids": [[1, 2, 3, 4, 5, 0], [6, 7, 8, 9, 1, 2]],
    "labels": [[-100, 2, -100, -100, 5, -100], [-100, 7, 8, 9, 1, 2]],
    "position_ids": [[0, 1, 0, 1, 2, 0], [0, 1, 2, 3, 4, 5]],
    "segment_ids": [[1, 1, 2, 2, 2, 0], [1] * 6],
}


def lists(arrays):
    return {name: each.tolist() for name, each in arrays.items()}


def test_samples_and_columns_give_the_same_arrays():
    columns = {name: [np.array(pack[name]) for pack in PACKS] for name in PACKS[0]}
    assert lists(shardtool.packed_arrays(PACKS)) == lists(shardtool.packed_arrays(columns)) == EXPECTED


def test_a_shifted_label_is_the_next_token_of_the_same_document():
    shifted = {name: [row[1:] if name == "labels" else row[:-1] for row in rows] for name, rows in EXPECTED.items()}
    assert lists(shardtool.packed_arrays(PACKS, shift=True)) == shifted


def test_it_loads_no_torch():
    program = f"import sys, shardtool; shardtool.packed_arrays({PACKS}); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"

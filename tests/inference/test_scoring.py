import math

import numpy as np

from tests.inference.cases import CONTEXT, draw_tokens, random_model, small
from zoo.data.batch import Batch
from zoo.evaluate import describe
from zoo.inference import Score, score


def test_padding_moves_neither_the_loss_nor_the_expert_load():
    model = random_model(small())
    real = np.arange(CONTEXT) < np.array([[20], [0]])

    def padded_with(token):
        tokens = np.where(real, draw_tokens(CONTEXT), token).astype(np.int32)
        return score(model, [Batch(tokens, tokens, real, real.astype(np.int32))] * 2)

    first, second = padded_with(0), padded_with(9)
    assert (first.nats, first.tokens, first.counts.tolist()) == (second.nats, 40, second.counts.tolist())
    assert first.counts.sum(1).tolist() == [40 * model.config.moe.top_k] * 2


def test_bits_per_byte_counts_bytes_and_the_load_is_per_layer():
    lines = describe(Score(10 * math.log(8), 10, np.array([[3, 1], [0, 4]])), 40, (1, 3)).splitlines()
    assert [line.split()[-1] for line in lines[:4]] == ["10", "2.0794", "8.0000", "0.7500"]
    assert [line.split() for line in lines[-2:]] == [
        ["1", "1.50", "0", "75.0", "25.0"],
        ["3", "2.00", "1", "0.0", "100.0"],
    ]

"""Against transformers itself. Without it, the stored fixtures stand in."""

import jax
import numpy as np
import pytest

import zoo
from tests.hub.cases import (
    CASES,
    FIXTURES,
    STORED,
    TOKENS,
    assert_close,
    assert_same_weights,
    read_checkpoint,
    write_checkpoint,
)
from zoo.config import ModelConfig
from zoo.data.tokenizer import load_tokenizer
from zoo.hub.export import export
from zoo.hub.tensors import Tensors
from zoo.hub.weights import abstract_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
reference = pytest.importorskip("tests.hub.reference")


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers_on_load_and_after_export(case, tmp_path):
    theirs = reference.random_model(case)
    expected = reference.logits(theirs)
    theirs.save_pretrained(tmp_path / "published", max_shard_size="12KB")
    ours = zoo.load(tmp_path / "published")
    assert_close(ours(TOKENS), expected)

    assert export(ours, tmp_path / "exported") == theirs.config.model_type
    assert_close(reference.logits(reference.open_folder(tmp_path / "exported")), expected)
    assert read_checkpoint(tmp_path / "exported")[1].keys() == read_checkpoint(tmp_path / "published")[1].keys()

    theirs.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert_same_weights(zoo.load(tmp_path / "fused"), ours)


@pytest.mark.parametrize("family", STORED)
def test_the_stored_logits_are_what_transformers_gives(family):
    assert_close(np.load(FIXTURES / family / "logits.npy"), reference.logits(reference.open_folder(FIXTURES / family)))


# Softmax renormalised, softmax as it stands, grouped sigmoid, and softmax of biased logits.
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "deepseek_v3", "gpt_oss"])
def test_every_gradient_equals_transformers(family, tmp_path):
    theirs, ours = reference.open_folder(FIXTURES / family), zoo.load(FIXTURES / family)
    direction = np.random.default_rng(0).normal(size=(*TOKENS.shape, theirs.config.vocab_size)).astype(np.float32)
    (theirs(torch.tensor(TOKENS)).logits * torch.tensor(direction)).sum().backward()
    export(jax.jit(jax.grad(lambda model: (model(TOKENS) * direction).sum()))(ours), tmp_path / "gradient")
    gradient = reference.open_folder(tmp_path / "gradient").state_dict()
    for name, parameter in theirs.named_parameters():
        assert_close(gradient[name], parameter.grad)


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        ({}, "qwen3_moe"),
        ({"moe.router.scoring": "sigmoid", "moe.router.balancing": "bias", "num_layers": 1}, "glm4_moe"),
    ],
)
def test_a_model_of_our_own_opens_in_transformers_with_the_byte_tokenizer(settings, family, tmp_path):
    shapes, rng = abstract_model(ModelConfig(vocab_size=257).updated(settings), "float32"), np.random.default_rng(0)

    def draw(path, leaf):
        scale = 0.1 if settings or path[-1].name != "selection_bias" else 0
        return jax.device_put(rng.normal(path[-1].name.endswith("gain"), scale, leaf.shape).astype(np.float32))

    ours = jax.tree.map_with_path(draw, shapes)
    assert export(ours, tmp_path, load_tokenizer("bytes")) == family
    theirs, text = reference.open_folder(tmp_path), "naïve = 1\n"
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert (ids, theirs.generation_config.eos_token_id) == (list(text.encode()), 256)
    assert_close(reference.logits(theirs, [ids]), ours(np.array([ids])))


def test_mxfp4_is_dequantised_as_transformers_does(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    blocks, scales = rng.integers(0, 256, (3, 5, 2, 16), np.uint8), rng.integers(120, 130, (3, 5, 2), np.uint8)
    write_checkpoint(tmp_path, {}, {"w_blocks": blocks, "w_scales": scales})
    expected = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
    np.testing.assert_array_equal(Tensors([tmp_path / "model.safetensors"], None).read("w"), expected)

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.inference.cases import assert_close, decoded_logits, draw_tokens, full_logits, random_model, small
from tests.parallel.meshes import on_mesh
from zoo.config import MoEBackend
from zoo.inference import decoder, generate
from zoo.kernels import stacks
from zoo.mesh import shardings
from zoo.model.sharding import partition_specs

FAMILIES = ["qwen2_moe", "qwen3_moe", "granitemoe", "deepseek_v3", "gpt_oss", "grug"]
FAMILIES += [pytest.param(name, marks=pytest.mark.slow) for name in ("mixtral", "olmoe", "glm4_moe")]
SEQUENCES = draw_tokens(27, 9)


@pytest.mark.parametrize("family", FAMILIES)
def test_cached_decoding_equals_the_full_forward_pass(family):
    model = random_model(small(family))
    assert_close(decoded_logits(model, SEQUENCES, 7), full_logits(model, SEQUENCES, 7))


def backend_case(backend):
    # On one device, decoding depends on the backend through its W13 layout alone.
    quick = backend in (MoEBackend.SONIC_XLA_INTERLEAVED_W13, MoEBackend.RING)
    return pytest.param(backend, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize("backend", [backend_case(backend) for backend in MoEBackend])
def test_every_backend_decodes_alike_and_drops_no_token(backend):
    expected = full_logits(random_model(small("gpt_oss")), SEQUENCES, 7)
    capacity = 0.25 if backend.expert_parallel else None
    model = random_model(small("gpt_oss", moe__backend=backend, moe__capacity_factor=capacity))
    with on_mesh(2, 2) if backend.expert_parallel else jax.set_mesh(None):
        model = jax.device_put(model, shardings(partition_specs(model)))
        assert_close(decoded_logits(model, SEQUENCES, 7), expected)


def test_long_prompts_cross_chunks_blocks_a_window_and_the_growth_of_the_cache():
    model = random_model(small("gpt_oss", max_seq_len=2048, attention__window=150))
    sequences = draw_tokens(1028, 300)
    padded = [sequence + [0] * (1028 - len(sequence)) for sequence in sequences]
    logits = np.asarray(model(np.array(padded)))
    assert_close(decoded_logits(model, sequences, 8), np.stack([logits[0, -9:], logits[1, 291:300]]))


@pytest.mark.parametrize("bfloat16_products", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_bfloat16_stays_near_float32(monkeypatch, bfloat16_products):
    monkeypatch.setattr(stacks, "multiplies_bfloat16", lambda: bfloat16_products)
    # Every expert is picked, so that rounding cannot flip a choice. The context keeps the two programs apart.
    config = small("gpt_oss", moe__num_experts=4, max_seq_len=31 + bfloat16_products)
    model = random_model(config.updated({"dtype": "bfloat16"}))
    wide = jax.tree.unflatten(
        jax.tree.structure(random_model(config)), [np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(model)]
    )
    assert_close(decoded_logits(model, SEQUENCES, 7), full_logits(wide, SEQUENCES, 7), 2**-5)


def test_a_prompts_logits_do_not_depend_on_its_batch():
    model, (long, short, other) = random_model(small()), draw_tokens(27, 9, 9)
    alone = decoded_logits(model, [short], 7)[0]
    assert_close(decoded_logits(model, [long, short], 7)[1], alone, 1e-5)
    assert_close(decoded_logits(model, [short, other], 7)[0], alone, 1e-5)


def test_other_lengths_and_sampling_settings_compile_nothing(caplog):
    model = random_model(small())
    assert model.embedding.committed  # as a loaded model's arrays are
    generate(model, draw_tokens(20, 3), max_new_tokens=2)
    with jax.log_compiles():
        for length in (1, 7, 17, 29):
            generate(model, draw_tokens(length, 2), max_new_tokens=3 + length, temperature=length, top_k=length)
        assert "Compiling" not in caplog.text
        jax.jit(lambda: jnp.zeros(3))()
        assert "Compiling" in caplog.text


class Traced(Exception):
    pass


PROGRAM = decoder._program


def traced_step(monkeypatch, model, length, on_cpu=True):
    program = PROGRAM(on_cpu)

    def stop(*args):
        raise Traced(program.trace(*args))

    monkeypatch.setattr(decoder, "_program", lambda _: stop)
    with pytest.raises(Traced) as caught:
        decoder.Decoder(model, draw_tokens(length))
    return caught.value.args[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_reads_only_the_chosen_experts_and_copies_none(monkeypatch, dtype):
    experts, hidden, width = 24, 64, 1024
    model = random_model(
        small(dtype=dtype, hidden_dim=hidden, moe__num_experts=experts, moe__top_k=2, moe__expert_dim=width)
    )
    compiled = traced_step(monkeypatch, model, 1).lower().compile()
    one_expert = 3 * hidden * width * jnp.dtype(dtype).itemsize
    assert compiled.memory_analysis().temp_size_in_bytes < one_expert / 2

    # Whatever takes a whole stack of experts passes it on as it is, or gathers from it.
    text = compiled.as_text()
    shapes = rf"(?:2,{experts}|{2 * experts}),(?:{hidden},{2 * width}|{width},{hidden})"
    names = "|".join(map(re.escape, re.findall(rf"(%\S+) = \w+\[{shapes}\]", text)))
    users = re.findall(rf"= (.*?) ([\w-]+)\((?:[^()\n]*, )?(?:{names})[,)]", text)
    assert {operation for _, operation in users} - {"tuple", "bitcast", "fusion"} == {"gather"}
    gathered = [re.search(r"\[(\d+)", shape)[1] for shape, operation in users if operation == "gather"]
    assert gathered == ["2", "2"]


def test_bfloat16_weights_are_viewed_as_bits_in_the_same_memory():
    array = random_model(small("gpt_oss", dtype="bfloat16")).runs[0].mlp.experts.w13
    assert stacks.view_bits(array).unsafe_buffer_pointer() == array.unsafe_buffer_pointer()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("length", [1, 20])
def test_decoding_lowers_for_accelerators(monkeypatch, platform, length):
    traced = traced_step(monkeypatch, random_model(small()), length, on_cpu=False)
    assert "stablehlo.while" in traced.lower(lowering_platforms=(platform,)).as_text()

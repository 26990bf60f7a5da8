import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.cases import Attention, attention_and_gradients, dense_attention
from zoo.config import MeshConfig
from zoo.kernels.attention import causal_attention
from zoo.kernels.flash import dispatch, packed_attention
from zoo.kernels.flash.library import cudnn_attention, splash_attention
from zoo.kernels.flash.portable import first_keys, portable_attention
from zoo.mesh import make_mesh
from zoo.moe.reference import relative_error

TOLERANCE = {"float32": 1e-5, "bfloat16": 1e-2}
CASES = {
    "off the block size, shared keys, narrow values": Attention(601, heads=4, value_dim=4),
    "window and sinks": Attention(1030, heads=4, window=70, sinks=True),
    "one block, wide values, window": Attention(37, kv_heads=1, value_dim=40, window=5),
    "bfloat16": Attention(530, dtype="bfloat16"),
}


def blocked(q, k, v, starts, sinks, window):
    return causal_attention(q, k, v, first_keys(starts, window or q.shape[1]), sinks)


def portable(q, k, v, starts, sinks, window):
    return portable_attention(q, k, v, first_keys(starts, window or q.shape[1]), sinks, window or q.shape[1])


# What cuDNN would be given, run by XLA's implementation of the same call.
folded = partial(cudnn_attention, implementation="xla")
splash = partial(splash_attention, interpret=True)


def chosen(q, k, v, starts, sinks, window):
    return packed_attention(q, k, v, starts, sinks, jnp.int32(window or 2**30), {5, None})


@functools.cache
def expected(case):
    return jax.device_get(attention_and_gradients(dense_attention, case.window, *case.draw()))


def assert_matches(kernel, case):
    results = attention_and_gradients(kernel, case.window, *case.draw())
    assert results[0].dtype == case.dtype
    errors = [relative_error(*pair) for pair in zip(results, expected(case), strict=True)]
    assert np.max(errors) < TOLERANCE[case.dtype], errors


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        pytest.param(
            kernel,
            case,
            id=f"{name}-{title}",
            marks=[pytest.mark.slow] * (not case.sinks if kernel is splash else title == "bfloat16"),
        )
        for name, kernel in {"blocked": blocked, "portable": portable, "cudnn": folded, "splash": splash}.items()
        for title, case in CASES.items()
        if not (kernel is folded and case.sinks)
    ],
)
def test_values_and_gradients_match_dense_attention(kernel, case):
    assert_matches(kernel, case)


def test_the_folded_mask_keeps_every_one_token_document_apart_under_large_logits():
    q, k, v, *_ = Attention(300).draw()
    starts = np.tile(np.arange(300), (2, 1))
    np.testing.assert_array_equal(jax.jit(folded)(1000 * q, k, v, starts, None, None), v)


@pytest.mark.parametrize("kernel", [blocked, portable])
def test_memory_grows_with_the_length_and_not_its_square(kernel):
    def scratch(length):
        program = attention_and_gradients.lower(kernel, None, *Attention(length).draw()).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(8192) < 5 * scratch(2048)


def test_a_batch_split_over_devices_gives_the_same_sink_gradient():
    case = Attention(37, window=5, sinks=True)
    expected(case)
    with jax.set_mesh(make_mesh(MeshConfig(data=3, expert=2))):
        assert_matches(chosen, case)


def offer(monkeypatch, platform, kernel):
    """Stand in for a machine with a library kernel. Returns a function that has not been traced yet."""
    monkeypatch.setattr(dispatch, "_on_offer", lambda *_: {platform: kernel})
    return partial(chosen)


def test_a_library_kernel_that_passes_its_trial_serves_each_layers_window(monkeypatch, caplog):
    attend = offer(monkeypatch, "cpu", folded)
    monkeypatch.setattr(dispatch, "causal_attention", None)
    case = CASES["one block, wide values, window"]
    assert_matches(attend, case)
    assert_matches(attend, case._replace(window=None))
    assert not caplog.text


def ignores_documents(q, k, v, starts, sinks, window):
    return dense_attention(q, k, v, 0 * starts, sinks, window)


def loses_a_gradient(q, k, *rest):
    return dense_attention(q, jax.lax.stop_gradient(k), *rest)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(ignores_documents, "relative error"), (loses_a_gradient, "relative error"), (cudnn_attention, "cuDNN")],
)
def test_a_library_kernel_that_is_wrong_or_refuses_is_left_out_with_a_warning(monkeypatch, caplog, kernel, reason):
    *args, _ = Attention(37).draw()
    attend = offer(monkeypatch, "cpu", kernel)
    program = str(jax.make_jaxpr(partial(attend, window=5))(*args))
    assert reason in caplog.text
    monkeypatch.undo()
    assert program == str(jax.make_jaxpr(partial(chosen, window=5))(*args))


@pytest.mark.parametrize(
    ("host", "platform", "call", "count"), [("gpu", "cuda", "__cudnn$fmha", 4), ("tpu", "tpu", "@tpu_custom_call", 6)]
)
def test_the_library_kernels_lower_for_their_own_platform_only(monkeypatch, host, platform, call, count):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 92000)
    monkeypatch.setattr(jax, "default_backend", lambda: host)
    monkeypatch.setattr(dispatch, "_trusted", lambda *_: True)
    case = Attention(1000, heads=4, head_dim=64, value_dim=64, sinks=host == "tpu", dtype="bfloat16")
    with jax.set_mesh(make_mesh(MeshConfig(data=3, expert=2))):
        traced = attention_and_gradients.trace(partial(chosen), 5, *case.draw())
        assert traced.lower(lowering_platforms=(platform,)).as_text().count(call) == count
        assert call not in traced.lower(lowering_platforms=("cpu",)).as_text()

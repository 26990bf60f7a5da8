"""Random expert-layer problems, and their values and gradients under a backend or the reference."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from zoo.moe import ExpertWeights, MoEBackend, MoEExpertMlp, swiglu
from zoo.moe.reference import reference_moe, relative_error

LOCAL = [backend for backend in MoEBackend if not backend.expert_parallel and backend is not MoEBackend.AUTO]
TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}


@dataclasses.dataclass(frozen=True)
class Case:
    x: np.ndarray
    experts: np.ndarray
    weights: np.ndarray
    arrays: ExpertWeights
    dout: np.ndarray


def make_case(T, H, I, E, K, *, seed=0, bias=False, dtype="float32", skew=0.0):  # noqa: E741
    rng = np.random.default_rng(seed)

    def draw(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape)).astype(jnp.dtype(dtype))

    biases = (draw(E, I), draw(E, I), draw(E, H)) if bias else ()
    arrays = ExpertWeights(draw(E, H, I, scale=H**-0.5), draw(E, H, I, scale=H**-0.5), draw(E, I, H), *biases)
    experts = np.argsort(rng.gumbel(size=(T, E)) + skew * rng.standard_normal(E))[:, -K:].astype(np.int32)
    return Case(draw(T, H), experts, rng.random((T, K), np.float32), arrays, draw(T, H))


def build(arrays, backend, **options):
    biases = {name: value for name, value in arrays._asdict().items() if name.startswith("b_")}
    return MoEExpertMlp.from_weights(*arrays[:3], backend=backend, **biases, **options)


@eqx.filter_jit
def _differentiate(function, x, experts, weights, arrays, dout):
    y, pullback = jax.vjp(lambda x, weights, arrays: function(x, experts, weights, arrays), x, weights, arrays)
    dx, d_weights, d_arrays = pullback(dout.astype(y.dtype))
    results = {"y": y, "x": dx, "weights": d_weights, **d_arrays._asdict()}
    return {name: value for name, value in results.items() if value is not None}


@functools.cache
def _function(backend, **options):
    if backend is None:
        return functools.partial(reference_moe, activation=options.get("activation", swiglu))
    return lambda x, experts, weights, arrays: build(arrays, backend, **options)(x, experts, weights)


def run(case, backend, **options):
    """The output and every gradient, by name. The backend None is the reference."""
    return _differentiate(_function(backend, **options), case.x, case.experts, case.weights, case.arrays, case.dout)


def assert_close(actual, expected, tolerance=TOLERANCE["float32"]):
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert all(error < tolerance for error in errors.values()), errors

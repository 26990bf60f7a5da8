import jax
import jax.numpy as jnp
import numpy as np
import pytest

from zoo import ZooError
from zoo.training.checkpoints import Checkpoints


def test_a_save_holds_its_own_steps_values_though_the_buffers_are_donated(tmp_path):
    state, checkpoints = {"model": {"weight": jnp.arange(2.0**22)}}, Checkpoints(tmp_path)
    step = jax.jit(lambda state: jax.tree.map(lambda array: array + 1, state), donate_argnums=0)
    state = step(state)
    checkpoints.save(1, state)
    for _ in range(20):
        state = step(state)
    checkpoints.wait()
    np.testing.assert_array_equal(checkpoints.restore(state)[1]["model"]["weight"], np.arange(2**22) + 1)


def test_weights_that_are_not_finite_never_replace_good_ones(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=1)
    checkpoints.save(1, {"model": {"weight": jnp.ones(3)}})
    with pytest.raises(ZooError, match="not finite after step 2"):
        checkpoints.save(2, {"model": {"weight": jnp.array([1, jnp.nan, 1])}})
    assert checkpoints.steps() == [1]

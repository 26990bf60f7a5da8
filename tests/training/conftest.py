import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tests.training.runs import TEXT
from zoo.mesh import AXES


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "squares.txt"
    path.write_text(TEXT)
    return str(path)


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    """Runs in this process take one of the simulated devices, and share their compiled programs."""
    mesh = jax.make_mesh((1, 1), AXES, (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices()[:1])
    compilation_cache.reset_cache()
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("zoo.training.loop.make_mesh", lambda _: mesh)
        yield
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()

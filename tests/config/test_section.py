import pytest

from zoo.config import MoEBackend, MoEConfig, RunConfig
from zoo.errors import ZooError


def test_python_callers_may_name_a_choice_by_its_string():
    assert MoEConfig(backend="scatter").backend is MoEBackend.SCATTER


def test_keys_that_depend_on_each_other_change_together():
    moe = RunConfig().updated({"model.moe.top_k": 40, "model.moe.num_experts": 64}).model.moe
    assert (moe.top_k, moe.num_experts) == (40, 64)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.num_layers", 0),
        ("model.num_layers", True),
        ("model.num_layers", None),
        ("model.dense_layers", (99,)),
        ("model.moe.top_k", 999),
        ("model.moe.backend", "fastest"),
        ("model.moe.router.num_groups", 7),
        ("model.attention.num_kv_heads", 7),
        ("optimizer.learning_rate", -1),
        ("optimizer.learning_rate", float("inf")),
        ("trainer.microbatches", 7),
        ("mesh.expert", 0),
    ],
)
def test_an_impossible_value_is_refused_by_its_dotted_key(key, value):
    with pytest.raises(ZooError, match=f"^{key} is "):
        RunConfig().updated({key: value})

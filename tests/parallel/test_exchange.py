"""The exchange's offsets and sizes, against a NumPy model of `lax.ragged_all_to_all`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.parallel.meshes import on_mesh
from zoo.moe.exchange import exchange, plan_exchange

LENGTH, MOST_PER_EXPERT = 7, 5


def collective(operands, length, plans):
    """What JAX documents. Slice `i` goes to device `i // per_device`, at an offset that the sender gives."""
    devices, per_device = len(operands), len(plans[0].send_sizes) // len(operands)
    outputs = np.zeros((devices, length))
    for sender, plan in enumerate(plans):
        for i, (source, size, target) in enumerate(zip(*plan[:3], strict=True)):
            receiver, slot = divmod(i, per_device)
            assert plans[receiver].recv_sizes[sender * per_device + slot] == size >= 0
            assert 0 <= source <= len(operands[sender]) - size and 0 <= target <= length - size
            assert not outputs[receiver, target : target + size].any(), "two slices overlap"
            outputs[receiver, target : target + size] = operands[sender][source : source + size]
    return outputs


@jax.jit
def every_plan(counts, index):
    return [plan_exchange(counts, jnp.int32(me), index, LENGTH) for me in range(len(counts))]


def draw_rows(data, devices, local):
    """Each device's rows per expert, and the rows: distinct numbers that sort by expert, then source, then place."""
    counts = data.draw(arrays(np.int32, (devices, devices * local), elements=st.integers(0, MOST_PER_EXPERT)))
    rows = np.zeros((devices, devices * local * MOST_PER_EXPERT))
    for source, own in enumerate(counts):
        rows[source, : own.sum()] = 1000 * np.repeat(np.arange(len(own)), own) + 100 * source + np.arange(own.sum()) + 1
    return counts, rows


@pytest.mark.parametrize(("devices", "local"), [(2, 3), (3, 2), (5, 1)])
@given(data=st.data())
def test_rows_reach_their_experts_in_order_and_come_back_once(devices, local, data):
    counts, rows = draw_rows(data, devices, local)
    arrived, returned = [], np.zeros_like(rows)
    for index in range(counts.reshape(devices, devices, local).sum((0, 2)).max() // LENGTH + 2):
        there, back = zip(*jax.device_get(every_plan(counts, index)), strict=True)
        arrived.append(collective(rows, LENGTH, there))
        returned += collective(arrived[-1], rows.shape[1], back)
    for holder, received in enumerate(np.concatenate(arrived, axis=1)):
        due = np.sort(rows[(rows > 0) & (rows // 1000 // local == holder)])
        np.testing.assert_array_equal(received, np.pad(due, (0, len(received) - len(due))))
    np.testing.assert_array_equal(returned, rows)


@jax.jit
@jax.shard_map(in_specs=(jax.P("expert"), jax.P(), jax.P()), out_specs=jax.P("expert"), check_vma=False)
def there_and_back(rows, counts, index):
    there, back = plan_exchange(counts, jax.lax.axis_index("expert"), index, LENGTH)
    arrived = exchange(rows.T, there, back, LENGTH)
    return arrived.T, exchange(arrived, back, there, rows.size).T


@settings(max_examples=50)
@given(data=st.data(), index=st.integers(0, 3))
def test_the_cpus_padded_exchange_does_what_the_collective_does(data, index):
    counts, rows = draw_rows(data, 3, 2)
    there, back = zip(*jax.device_get(every_plan(counts, index)), strict=True)
    with on_mesh(1, 3):
        arrived, returned = jax.device_get(there_and_back(rows, counts, index))
    np.testing.assert_array_equal(arrived, collective(rows, LENGTH, there))
    np.testing.assert_array_equal(returned, collective(arrived, rows.shape[1], back))

"""Meshes of some of the simulated devices."""

import jax
from jax.sharding import AxisType


def on_mesh(data, expert, kind=AxisType.Auto):
    devices = jax.devices()[: data * expert]
    return jax.set_mesh(jax.make_mesh((data, expert), ("data", "expert"), (kind,) * 2, devices=devices))

"""Tile sizes, and the limits that a Hopper multiprocessor puts on them."""

from dataclasses import dataclass

from zoo.errors import ZooError

# A copy moves whole patches of 8 rows by 128 bytes. One that starts inside a patch is silently moved to its corner.
PATCH_ROWS, PATCH_COLUMNS = 8, 64

# Two warpgroups multiply, each half of a tile's rows, while a third loads. Their registers per thread share 512.
MULTIPLIERS = 2
MULTIPLIER_REGISTERS, LOADER_REGISTERS = 232, 40

_MAX_ACCUMULATOR_REGISTERS = 128  # the rest hold its bfloat16 copy, masks and addresses
_MAX_SHARED_BYTES = 224 * 1024  # of 227 KiB; the rest holds barriers and Pallas' own scratch


@dataclass(frozen=True)
class Tiles:
    """How a product is cut up. Sizes that a Hopper GPU cannot hold are refused here, before anything compiles.

    Attributes:
        m: Rows of an output tile.
        n: Columns of an output tile.
        k: How much of the summed dimension one step takes.
        stages: How many steps' operands shared memory holds, so that loads run ahead of the products.
        band: Output is visited in bands this many tiles wide, so that tiles in flight share operands in the L2 cache.
        blocks: How many thread blocks share the tiles; by default one per multiprocessor.
    """

    m: int = 128
    n: int = 256
    k: int = 64
    stages: int = 3
    band: int = 8
    blocks: int | None = None

    def __post_init__(self) -> None:
        if self.m not in (128, 256) or self.n not in (128, 256) or self.k not in (64, 128):
            raise ZooError(f"{self} does not suit the tensor cores: use 128 or 256 for m and n, and 64 or 128 for k.")
        if self.stages < 2 or self.band < 1 or (self.blocks is not None and self.blocks < 1):
            raise ZooError(f"{self} has a count that is too small: use at least 2 stages, 1 band and 1 block.")
        if self.accumulator_registers > _MAX_ACCUMULATOR_REGISTERS:
            raise ZooError(f"{self} needs too many registers: halve m or n.")
        if self.shared_bytes > _MAX_SHARED_BYTES:
            raise ZooError(f"{self} needs {self.shared_bytes // 1024} KiB of shared memory: use fewer stages.")

    @property
    def accumulator_registers(self) -> int:
        """The float32 sums that each of a warpgroup's 128 threads holds."""
        return self.m // MULTIPLIERS * self.n // 128

    @property
    def shared_bytes(self) -> int:
        """Every stage's operands and one output tile, in bfloat16."""
        return 2 * (self.stages * self.k * (self.m + self.n) + self.m * self.n)

"""The grouped product as Hopper kernels in Pallas Mosaic GPU. Import this only when it is chosen."""

from zoo.kernels.mosaic.products import gmm, tgmm
from zoo.kernels.mosaic.tiles import Tiles

__all__ = ["Tiles", "gmm", "tgmm"]

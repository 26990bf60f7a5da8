"""Array kernels, with a path for each platform."""

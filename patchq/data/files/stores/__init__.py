"""Arrays that can be read box by box: Zarr, HDF5, NumPy and Blosc2."""

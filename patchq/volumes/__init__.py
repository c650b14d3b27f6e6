"""Where voxels come from: datasets, files and the cache."""

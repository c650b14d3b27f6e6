"""The names of the cache's entries. A name changes whenever its entry's voxels may change."""

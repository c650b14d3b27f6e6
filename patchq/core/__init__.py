"""What every other folder builds on: errors, records, voxels, statistics, and the facts of the system and the job."""

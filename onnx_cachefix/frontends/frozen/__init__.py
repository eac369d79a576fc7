"""For an export whose state was frozen into constants: find the writes, and account for all else."""

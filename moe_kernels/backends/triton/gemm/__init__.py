"""The portable grouped matmuls, and the tile scheduler and epilogue arithmetic that `hopper` shares."""

"""Finds this process's rank, without importing a framework that the program has not."""

import os
import sys


def launched_rank() -> tuple[int, int]:
    """Returns the rank and world size of `torch.distributed`, of JAX, or else of the launcher."""
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    # Asking JAX for its process would start its backend, which takes an accelerator's memory.
    if jax and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1

"""Writes the dataset, state and values that pin format version 1.

They are frozen once that version is released: a later format gets a folder of its own. Until then,
`python -m tests.loaders.version1.generate` writes them again.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import packmix
from tests.loaders.datasets import KINDS_JOB, kinds_table

HERE = Path(__file__).parent
# The run that the state was saved from, on rank 0 of 2. It resumes here on one rank.
RUN = {"split": "train", "epochs": None, "seed": 3, "window": {"frames": 2}}


def resumed_values(dataset, state):
    """Returns what a resumed run gives over the next two epochs."""
    loader = dataset.batches(batch_size=10, columns=["id", "frames"], **RUN)
    loader.load_state_dict(state)
    batches = [next(loader) for _ in range(13)]
    return {f"resumed.{key}": np.stack([batch[key] for batch in batches]) for key in batches[0]}


def decoded_values(dataset):
    """Returns every packed group of every split, decoded."""
    columns = ["id", *dataset.metadata.features]
    return {
        f"{split}.{key}": values
        for split in dataset.splits
        for key, values in next(dataset.batches(split, columns=columns)).items()
    }


def main():
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(kinds_table(), os.path.join(folder, "input.parquet"))
        output = os.path.join(folder, "dataset")
        packmix.build(
            {"input": os.path.join(folder, "input.parquet"), "output": output, **KINDS_JOB}
        )
        shutil.rmtree(HERE / "dataset", ignore_errors=True)
        shutil.copytree(output, HERE / "dataset")
    dataset = packmix.open(HERE / "dataset")
    first = dataset.batches(batch_size=5, world_size=2, **RUN)
    for _ in range(4):
        next(first)
    state = first.state_dict()
    (HERE / "state.json").write_text(json.dumps(state, indent=1) + "\n")
    values = decoded_values(dataset) | resumed_values(dataset, state)
    np.savez_compressed(HERE / "values.npz", **values)


if __name__ == "__main__":
    main()

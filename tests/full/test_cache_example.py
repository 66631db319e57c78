"""The examples cache a model's states on two ranks, are killed, resume, and train on the cache."""

import os
import re
import subprocess
import sys

import numpy as np
import psutil

import packmix
from examples.cache_states import help_paragraphs, load_model
from tests.full.servers import HOST, free_port
from tests.helpers import ROOT

TEXTS = 400
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


def launch(output):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += [f"--master-addr={HOST}", f"--master-port={free_port()}"]
    command += [ROOT / "examples/cache_states.py", output, f"--texts={TEXTS}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT)


def test_a_killed_run_resumes_and_its_cache_trains_an_autoencoder(tmp_path):
    with launch(tmp_path) as first:
        assert any("committed" in line for line in first.stdout)
        for process in [launcher := psutil.Process(first.pid), *launcher.children(recursive=True)]:
            process.kill()
    assert not (tmp_path / "metadata.json").exists()
    with launch(tmp_path) as second:
        starts = re.findall(r"starts at (\d+)", second.stdout.read())
    assert second.returncode == 0
    assert (len(starts), max(starts)) == (2, "128")

    ds, run, texts = packmix.open(tmp_path), load_model(), help_paragraphs()[:TEXTS]
    train, valid = (next(ds.batches(split, ds.num_rows(split))) for split in ("train", "valid"))
    assert sorted([*set(train["text"]), *set(valid["text"])]) == list(range(TEXTS))
    assert len({*zip(train["text"], train["_position"], strict=True)}) == len(train["text"])
    # One text from each side of the kill, on each rank.
    for text in np.unique(train["text"])[[0, 1, -2, -1]]:
        own = np.flatnonzero(train["text"] == text)
        own, (expected, _) = own[train["_position"][own].argsort()], run([texts[text]])
        assert train["tokens"][own].tolist() == expected["tokens"][0, 1:].tolist()
        hidden = expected["hidden"][0, 1:].float().numpy()
        assert np.square(train["hidden"][own] - hidden).mean() < hidden.var(axis=0).mean() / 30

    command = [sys.executable, ROOT / "examples/train_autoencoder.py", tmp_path]
    printed = subprocess.check_output(command, text=True, env=ENVIRONMENT)
    assert float(printed.split()[-1]) < 0.5

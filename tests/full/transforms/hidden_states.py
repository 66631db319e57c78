"""Runs a model in a pipeline that ends with `WritePool`: FOLDER, and then Beam's options.

It is a program, since the model imports Triton, which crashes a process that has TensorFlow.
"""

import sys
from pathlib import Path

import apache_beam as beam
import numpy as np
import torch
from apache_beam.ml.inference.base import KeyedModelHandler, ModelHandler, RunInference
from apache_beam.options.pipeline_options import PipelineOptions
from transformers import AutoModel, AutoTokenizer

from packmix.transforms import WritePool

MODEL = "distilbert/distilgpt2"
TEXTS = [f"Line {at} says {'again and ' * (at % 9)}that {at * at} is a square." for at in range(48)]


class HiddenStates(ModelHandler):
    """Notes each text that it is given in a file, which every runner's workers can reach here."""

    def __init__(self, log):
        super().__init__()
        self._log, self._tokenizer = log, AutoTokenizer.from_pretrained(MODEL)

    def load_model(self):
        return AutoModel.from_pretrained(MODEL, n_layer=2)

    def run_inference(self, batch, model, inference_args=None):
        for text in batch:
            with open(self._log, "a") as log:
                log.write(f"{text}\n")
            tokens = self._tokenizer(text, return_tensors="pt").input_ids
            with torch.no_grad():
                hidden = model(tokens).last_hidden_state[0].bfloat16()
            yield {"hidden": hidden, "tokens": tokens[0]}


def main(folder, options):
    plain = HiddenStates(folder / "plain.log")
    rows = list(plain.run_inference(TEXTS, plain.load_model()))
    expected = {name: torch.cat([row[name] for row in rows]).float() for name in rows[0]}
    np.savez(folder / "expected.npz", **expected)
    job = {
        "output": folder / "pool",
        "explode": ["hidden", "tokens"],
        "pack": [{"columns": ["hidden"], "bits": 8, "scheme": "uniform"}],
    }
    with beam.Pipeline(options=PipelineOptions(options)) as pipeline:
        _ = (
            pipeline
            | beam.Create(list(enumerate(TEXTS)))
            | RunInference(KeyedModelHandler(HiddenStates(folder / "pipeline.log")))
            | beam.MapTuple(lambda text, result: {"text": text, **result})
            | WritePool(job)
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

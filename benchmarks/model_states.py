"""States of real models, rounded to bfloat16 as people cache them, as `[texts, tokens, ...]`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from transformers import AutoModel, AutoTokenizer

from .scores import Matrix, load_splits

TOKENS = 128
_BATCH = 16


def corpora(shared: Path) -> dict[str, str]:
    paragraphs = dict.fromkeys(p for page in topics.values() for p in page.split("\n\n"))
    queries = load_splits(shared / "data" / "embeddings")[0]["text"].to_pylist()
    return {"help": " ".join(" ".join(paragraphs).split()), "queries": " ".join(queries[::2])}


def tokenized(model: str, text: str) -> torch.Tensor:
    """Cuts a corpus into texts of equal length."""
    tokenizer = AutoTokenizer.from_pretrained(model, model_max_length=len(text))
    return torch.tensor(tokenizer(text, add_special_tokens=False).input_ids).unfold(
        0, TOKENS, TOKENS
    )


def of_texts(name: str, layers: Sequence[int], shared: Path, count: int) -> Matrix:
    """Takes texts evenly from both corpora. An encoder's layers come before its decoder's."""
    ids = torch.cat([tokenized(name, text) for text in corpora(shared).values()])
    model = AutoModel.from_pretrained(name, dtype=torch.float32).eval()

    def run(batch: torch.Tensor) -> torch.Tensor:
        output = model(batch, output_hidden_states=True)
        states = [
            each
            for key in sorted(output, reverse=True)
            if "hidden_states" in key
            for each in output[key]
        ]
        return torch.stack([states[layer] for layer in layers], dim=2)

    return _rounded(run, ids[np.linspace(0, len(ids) - 1, count).astype(int)])


def of_patches(name: str, layers: Sequence[int], count: int) -> Matrix:
    model = AutoModel.from_pretrained(name).eval()

    def run(batch: torch.Tensor) -> torch.Tensor:
        states = model(batch, output_hidden_states=True).hidden_states
        return torch.stack([states[layer] for layer in layers], dim=2)

    return _rounded(run, _crops(count, 154))


def _crops(count: int, side: int) -> torch.Tensor:
    """Cuts squares of many sizes from scikit-learn's two photographs, with their colours mixed."""
    random, crops = np.random.default_rng(0), []
    photos = [
        torch.tensor(each).permute(2, 0, 1) / 127.5 - 1 for each in load_sample_images().images
    ]
    for at in range(count):
        photo, size = photos[at % 2], random.integers(60, 400)
        top, left = (random.integers(length - size) for length in photo.shape[1:])
        crop = photo[None, random.permutation(3), top : top + size, left : left + size]
        crops.append(torch.nn.functional.interpolate(crop, side, mode="bilinear", antialias=True))
    return torch.cat(crops)


def _rounded(run: Callable[[torch.Tensor], torch.Tensor], inputs: torch.Tensor) -> Matrix:
    with torch.inference_mode():
        return torch.cat([run(batch).bfloat16() for batch in inputs.split(_BATCH)]).float().numpy()

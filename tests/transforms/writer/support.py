"""Texts whose every token has values that a test can work out again."""

import numpy as np

import packmix

WIDTH, LENGTH = 8, 12


def job_for(folder, **keys):
    return {
        "output": f"{folder}/pool",
        "pack": [{"columns": ["hidden"], "scheme": "uniform"}],
        "explode": ["hidden", "tokens"],
        **keys,
    }


def states(text, position):
    phases = np.multiply.outer(np.asarray(text) * 1.7 + position * 0.61, 1 + np.arange(WIDTH))
    return np.sin(phases).astype(np.float32)


def length_of(text):
    return 1 + np.asarray(text) * 7 % LENGTH


def batch_of(texts):
    """Returns the columns and the mask. Odd texts are padded on the left, and padding is NaN."""
    texts = np.asarray(texts)[:, None]
    positions = np.arange(LENGTH) - texts % 2 * (LENGTH - length_of(texts))
    mask = (positions >= 0) & (positions < length_of(texts))
    hidden = np.where(mask[..., None], states(texts, positions), np.nan)
    return {"text": texts[:, 0], "hidden": hidden, "tokens": texts * 100 + positions}, mask


def write_texts(writer, texts, size=10, **columns):
    for start in range(0, len(texts), size):
        rows, mask = batch_of(texts[start : start + size])
        writer.write(rows | columns, mask)


def write_all(job, texts, *arguments, **options):
    with packmix.Writer(job, *arguments, **options) as writer:
        write_texts(writer, texts)
    return writer


def stored(output, split="train", by="tokens"):
    return packmix.open(output).to_arrow(split).read_all().sort_by(by)


def assert_holds(output, texts, split="train", atol=0.02):
    """Each token of these texts is there once, with its own position and values."""
    rows = stored(output, split)
    expected = [(text, at) for text in sorted(texts) for at in range(length_of(text))]
    text, position = np.array(expected).T
    assert rows["text"].to_pylist() == text.tolist()
    assert rows["_position"].to_pylist() == position.tolist()
    assert rows["tokens"].to_pylist() == (text * 100 + position).tolist()
    np.testing.assert_allclose(rows["hidden"].to_pylist(), states(text, position), atol=atol)

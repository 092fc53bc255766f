"""The embedding model: where it comes from, and how it is run."""

import hashlib
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from keepwarm.search.errors import SearchError

HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
HUB_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
TOKENIZER_FILE = "tokenizer.json"
WEIGHTS_FILES = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
MAX_TOKENS = 128


class EmbeddingModel:
    def __init__(self, tokenizer_file: Path, weights_file: Path) -> None:
        import onnxruntime
        from tokenizers import Tokenizer, Truncation

        tokenizer = Tokenizer.from_file(str(tokenizer_file))
        tokenizer.padding, tokenizer.truncation = None, Truncation(MAX_TOKENS)
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(weights_file), options, ["CPUExecutionProvider"])
        self.digest = hashlib.sha256(tokenizer_file.read_bytes() + weights_file.read_bytes()).digest()
        self.dimensions = len(self.embed(""))

    def embed(self, text: str) -> NDArray[np.float32]:
        """A unit vector. Texts go singly: in a batch, quantisation makes each vector depend on the others."""
        ids = np.array([self._tokenizer.encode(text.encode(errors="ignore").decode()).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return unit(self._session.run(None, inputs)[0][0].mean(axis=0))

    def knows(self, word: str) -> bool:
        """Whether this is an English word that the model has whole, or with one ending."""
        if not (word.isascii() and word.isalpha()):
            return False
        return len(self._tokenizer.encode(word, add_special_tokens=False).ids) <= (1 if len(word) < 7 else 2)


def unit(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    return vector / np.float32(np.linalg.norm(vector))


def load_model(source: object) -> EmbeddingModel:
    """`source` is True for the hub, or a folder. A model is loaded once in a process."""
    if source is not True and not (isinstance(source, str | os.PathLike) and source):
        raise SearchError(f"semantic must be True, False or the model's folder, not {source!r}.")
    if not all(map(find_spec, ("huggingface_hub", "onnxruntime", "tokenizers"))):
        raise SearchError("Semantic search needs an extra: pip install 'keepwarm[semantic]'")
    return _from_folder(_download() if source is True else Path(source).expanduser().absolute())


@cache
def _download() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(HUB_MODEL, WEIGHTS_FILES[0], revision=HUB_REVISION)
        return Path(hf_hub_download(HUB_MODEL, TOKENIZER_FILE, revision=HUB_REVISION)).parent
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise SearchError(
            f"Cannot download {HUB_MODEL}: {error}\nTo work offline, set semantic to a folder that holds the model."
        ) from error


@cache
def _from_folder(folder: Path) -> EmbeddingModel:
    weights = [folder / name for name in WEIGHTS_FILES if (folder / name).is_file()]
    if not (weights and (folder / TOKENIZER_FILE).is_file()):
        raise SearchError(f"{folder} must be a folder with {TOKENIZER_FILE} and {WEIGHTS_FILES[0]} from {HUB_MODEL}.")
    try:
        return EmbeddingModel(folder / TOKENIZER_FILE, weights[0])
    except Exception as error:  # onnxruntime's errors have no narrower base class
        raise SearchError(f"Cannot load the model in {folder}: {error}") from error

"""Tools' vectors kept on disk, so that a restart or a changed catalogue embeds only what is new."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from keepwarm.errors import StoreError
from keepwarm.store import vectors as cache

logger = logging.getLogger(__name__)


def cached_vectors(
    keys: Sequence[bytes], dimensions: int, embed: Callable[[int], NDArray[np.float32]]
) -> NDArray[np.float32]:
    """A row for each key: the stored one, or else `embed(position)`. An unusable cache costs only time."""
    vectors = np.zeros((len(keys), dimensions), np.float32)
    stored, new = dict[bytes, bytes](), dict[bytes, bytes]()
    with suppress(StoreError):
        stored = cache.read(keys)
    for position, key in enumerate(keys):
        if len(stored.get(key, b"")) == vectors[position].nbytes:
            vectors[position] = np.frombuffer(stored[key], np.float32)
        else:
            vectors[position] = embed(position)
            new[key] = vectors[position].tobytes()
    if new:
        try:
            cache.write(new)
        except StoreError as error:
            logger.warning("%s", error)
    return vectors

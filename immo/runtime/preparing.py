"""Decoding images in other threads, while the models work."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from cachetools import LRUCache

from immo.core.episode import ImageRef

_THREADS = 8
_REMEMBERED = 1024


class ImagePreparer:
    """For agents that have `prepare_image`. Its errors are ignored, since `respond` meets them again."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS)
        self._started: LRUCache[tuple[int, str], Future[None]] = LRUCache(_REMEMBERED)

    def start(self, agent: object, images: Iterable[ImageRef]) -> list[Future[None]]:
        """Returns the work that is still under way for these images."""
        if not (prepare := getattr(agent, "prepare_image", None)):
            return []
        futures = []
        for image in images:
            if (key := (id(agent), image.source)) not in self._started:
                self._started[key] = self._pool.submit(prepare, image)
            futures.append(self._started[key])
        return [future for future in futures if not future.done()]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

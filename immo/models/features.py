"""Each image is encoded once: its features are kept in memory and on disk."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from cachetools import LRUCache, cached
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from immo.core.episode import ImageRef
from immo.core.images import image_digest, open_image
from immo.models.families import Family
from immo.models.layers import weights_digest
from immo.utils.files import cache_folder, write_atomically

_VERSION = 1
_DISK_BYTES = 20 * 2**30
_GPU_BATCH = 16
_PREPARED_BYTES = 512 * 2**20


@dataclass(frozen=True, slots=True)
class HashedImage:
    """An image, known by its content."""

    digest: str
    image: ImageRef = field(compare=False)


class FeatureCache:
    """Where the vision layers train, only the preprocessed pixels are kept."""

    def __init__(self, family: Family, on_disk: bool) -> None:
        self._family = family
        self._frozen = not family.settings.train_vision
        self._memory: LRUCache[str, Tensor] = LRUCache(
            max(family.settings.feature_cache_mb, 0) * 2**20, lambda tensor: tensor.nbytes
        )
        on_disk = on_disk and family.sees_images and self._frozen and family.settings.feature_cache_mb > 0
        # Now, because it reads the weights: MPS crashes if an image's thread uses it beside the model's.
        self._folder = _folder_for(family) if on_disk else None
        # Pixels wait here until they are encoded. A thread that needs those that another is making waits.
        self._prepared: LRUCache[str, Tensor] = LRUCache(_PREPARED_BYTES, lambda tensor: tensor.nbytes)
        self._preparing = threading.Condition()
        self._prepare = cached(self._prepared, lambda hashed: hashed.digest, condition=self._preparing)(
            lambda hashed: family.pixels(open_image(hashed.image))
        )

    def prepare(self, image: ImageRef) -> None:
        """Decodes and resizes an image that has not been seen. It uses no device, so any thread may."""
        digest = image_digest(image)
        if digest not in self._memory and not (self._folder and (self._folder / digest).exists()):
            self._prepare(HashedImage(digest, image))

    def check(self, image: ImageRef) -> HashedImage:
        """Raises for an unreadable image now, so that it cannot fail a whole batch later."""
        hashed = HashedImage(image_digest(image), image)
        if self._stored(hashed) is None:
            self._prepare(hashed)
        return hashed

    def of(self, rows: Sequence[Sequence[HashedImage]]) -> list[Tensor | None]:
        """For each row, the features of its images, one after the other."""
        distinct = {hashed.digest: hashed for images in rows for hashed in images}
        found = {
            digest: self._stored(hashed) if self._frozen else None for digest, hashed in distinct.items()
        }
        missing = [hashed for digest, hashed in distinct.items() if found[digest] is None]
        # A CPU gains nothing from batches, and features computed alone do not depend on their batch.
        size = len(missing) if not self._frozen else 1 if self._family.device.type == "cpu" else _GPU_BATCH
        for start in range(0, len(missing), size or 1):
            batch = missing[start : start + size]
            pixels_BCHW = torch.stack([self._pixels(hashed) for hashed in batch])
            with self._for_keeping() if self._frozen else contextlib.nullcontext():
                features_BND = self._family.encode_images(
                    pixels_BCHW.to(self._family.device, self._family.model.dtype)
                )
            for hashed, features_ND in zip(batch, features_BND.unbind(), strict=True):
                found[hashed.digest] = features_ND
                if self._frozen:
                    self._store(hashed, features_ND.detach().to("cpu", copy=True))
        placed = {digest: f.to(self._family.device) for digest, f in found.items() if f is not None}
        return [
            torch.cat([placed[hashed.digest] for hashed in images]) if images else None for images in rows
        ]

    @contextlib.contextmanager
    def _for_keeping(self) -> Iterator[None]:
        """Kept features are the same whether sampling or training first asks for them."""
        with torch.no_grad(), torch.autocast(self._family.device.type, enabled=False):
            yield

    def _pixels(self, hashed: HashedImage) -> Tensor:
        pixels = None if self._frozen else self._memory.get(hashed.digest)
        if pixels is None:
            pixels = self._prepare(hashed)
            with self._preparing:
                self._prepared.pop(hashed.digest, None)
            if not self._frozen:
                self._remember(hashed, pixels)
        return pixels

    def _stored(self, hashed: HashedImage) -> Tensor | None:
        stored = self._memory.get(hashed.digest)
        if stored is None and self._folder:
            with contextlib.suppress(OSError, SafetensorError, KeyError):
                stored = load((self._folder / hashed.digest).read_bytes())["features"]
                self._remember(hashed, stored)
        return stored

    def _remember(self, hashed: HashedImage, tensor: Tensor) -> None:
        if tensor.nbytes <= self._memory.maxsize:
            self._memory[hashed.digest] = tensor

    def _store(self, hashed: HashedImage, features_ND: Tensor) -> None:
        self._remember(hashed, features_ND)
        if self._folder:
            with contextlib.suppress(OSError):  # A full or read-only disk only costs time.
                write_atomically(self._folder / hashed.digest, save({"features": features_ND.contiguous()}))


def _folder_for(family: Family) -> Path:
    recipe = (family.processor.image_processor.to_json_string(), family.settings.image_size)
    about = repr((_VERSION, recipe, family.device.type, family.model.dtype))
    vision = (weight for name, weight in family.model.named_parameters() if family.layers.is_vision(name))
    root = cache_folder() / "features"
    with contextlib.suppress(OSError):
        _prune(root)
    return root / weights_digest(about, vision)


def _prune(root: Path) -> None:
    newest_first = sorted(((file.stat(), file) for file in root.glob("*/*")), key=lambda f: -f[0].st_mtime)
    total = 0
    for status, file in newest_first:
        total += status.st_size
        if total > _DISK_BYTES:
            file.unlink(missing_ok=True)

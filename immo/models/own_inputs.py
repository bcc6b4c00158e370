"""A prompt's inputs as the model's own `generate` would prepare them."""

import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from cachetools import LRUCache, cached
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.utils import ModelOutput

from immo.core.episode import ImageRef
from immo.core.images import image_digest, open_image
from immo.models.families import Family, GeneralVlm
from immo.models.features import HashedImage
from immo.models.inputs import Context

Inputs = dict[str, Any]
_DECODED_PIXELS = 100_000_000


class OwnInputs:
    """The processor's outputs, and the encoder's where it is frozen, are kept in memory."""

    def __init__(self, family: Family) -> None:
        self._family, self._model = family, family.model
        self._memory: LRUCache[Any, Any] = LRUCache(
            max(family.settings.feature_cache_mb, 0) * 2**20, _bytes_in
        )
        self._takes_positions = "position_ids" in inspect.signature(self._model.forward).parameters
        pictures: LRUCache[str, Any] = LRUCache(_DECODED_PIXELS, lambda each: each.width * each.height)
        self._picture = cached(pictures, lambda hashed: hashed.digest, condition=threading.Condition())(
            lambda hashed: open_image(hashed.image)
        )

    def prepare(self, image: ImageRef) -> None:
        """Decodes an image. Any thread may call it. The processor's resizing needs the prompt too."""
        self._picture(HashedImage(image_digest(image), image))

    def prompt_ids(self, text: str, images: Sequence[HashedImage]) -> list[int]:
        return list(self._processed(text, images)["input_ids"][0].tolist())

    def of(self, context: Context) -> tuple[Tensor, Inputs]:
        """The decoder's ids, and all other inputs. Ids after the rendered text count as generated ones."""
        ids_1T = torch.tensor([context.ids], device=self._family.device)
        inputs = {"input_ids": ids_1T}
        if isinstance(self._family, GeneralVlm):
            inputs = self._placed(self._processed(context.text, context.images))
        prompt_1P = inputs.pop("input_ids")
        if not prompt_1P.equal(ids_1T[:, : prompt_1P.shape[1]]):
            raise RuntimeError("A turn was recorded under another prompt than its call gives now.")
        inputs.setdefault("attention_mask", torch.ones_like(prompt_1P))
        if isinstance(self._family, GeneralVlm) and (start := self._family.decoder_start_id) is not None:
            encode, generation = (
                self._model._maybe_prepare_encoder_kwargs_for_generation,
                self._model.generation_config,
            )
            written_1T = torch.tensor([[start, *context.ids[prompt_1P.shape[1] :]]], device=ids_1T.device)
            return written_1T, encode(prompt_1P, inputs, "input_ids", generation)
        if self._takes_positions and "position_ids" not in inputs:
            inputs["position_ids"] = self._model._prepare_position_ids_for_generation(prompt_1P, inputs)
        if context.images and self._model._supports_mm_encoder_outputs():
            inputs = self._with_features(inputs, context.images)
        for _ in range(ids_1T.shape[1] - prompt_1P.shape[1]):
            inputs = self._model._update_model_kwargs_for_generation(ModelOutput(), inputs, False)
        return ids_1T, inputs

    def _processed(self, text: str, images: Sequence[HashedImage]) -> Inputs:
        family = self._family
        assert isinstance(family, GeneralVlm)
        key = (text, *(hashed.digest for hashed in images))
        return dict(self._kept(key, lambda: family.process(text, list(map(self._picture, images)))))

    def _with_features(self, inputs: Inputs, images: Sequence[HashedImage]) -> Inputs:
        """All of a prompt's images are encoded together: some models tile one alone and several whole."""
        encode = self._model._prepare_multimodal_encoder_kwargs_for_generation
        if self._family.settings.train_vision:
            return dict(encode(inputs))

        @torch.no_grad()
        def features() -> tuple[Any, list[str]]:
            rest = encode(dict(inputs))
            outputs = rest["mm_encoder_outputs"]
            if isinstance(image := outputs.get("image"), ModelOutput) and image.get("hidden_states"):
                image["hidden_states"] = ()  # Every layer's, where a model wanted one of them.
            return tree_map_only(Tensor, Tensor.cpu, outputs), sorted(inputs.keys() - rest.keys())

        outputs, consumed = self._kept((None, *(hashed.digest for hashed in images)), features)
        rest = {name: value for name, value in inputs.items() if name not in consumed}
        return rest | {"mm_encoder_outputs": tree_map_only(Tensor, self._on_device, outputs)}

    def _kept(self, key: Any, compute: Callable[[], Any]) -> Any:
        if (value := self._memory.get(key)) is None:
            value = compute()
            with suppress(ValueError):  # Larger than the whole cache.
                self._memory[key] = value
        return value

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._family.device)

    def _placed(self, inputs: Inputs) -> Inputs:
        def place(tensor: Tensor) -> Tensor:
            return self._on_device(tensor.to(self._model.dtype) if tensor.is_floating_point() else tensor)

        return dict(tree_map_only(Tensor, place, inputs))


def _bytes_in(value: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, Tensor))

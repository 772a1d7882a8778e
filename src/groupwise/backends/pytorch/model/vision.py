"""The frozen vision encoder, whose output for an image every pass over that image shares."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from groupwise.backends.common.image_formats import ImageFormat
from groupwise.backends.common.memory_model import FLOAT32, ImageCosts
from groupwise.backends.common.packing import Segment
from groupwise.errors import UsageError
from groupwise.types import Image, Media

PIXEL_COPIES = 5
"""How often an image's pixels exist in float32 while its processor works."""


class Vision:
    """Gives the text model its inputs for segments that hold images, or follow them."""

    def __init__(
        self,
        causal_lm: Any,
        image_format: ImageFormat,
        dtype: torch.dtype,
        fast: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """The encoder runs inside `fast`, and its output is kept in `dtype`."""
        self.format = image_format
        self._model, self._dtype, self._fast = causal_lm, dtype, fast
        self.cache_limit: Callable[[], int] = lambda: 0
        """The most bytes of features to keep. The newest image's are kept in any case."""
        self._features: OrderedDict[str, Tensor] = OrderedDict()
        self._cached_bytes = 0

    @property
    def costs(self) -> ImageCosts:
        config = self._model.config
        vision, size = config.vision_config, self._dtype.itemsize
        layers = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
        per_patch = (8 * vision.hidden_size + 3 * vision.intermediate_size) * size
        pixels = self.format.patches_per_token * vision.patch_size**2

        def encoding(tokens: int) -> int:
            processing = tokens * pixels * 3 * FLOAT32 * PIXEL_COPIES
            return int(processing + self.format.patches_at_once(tokens) * per_patch)

        return ImageCosts(layers * config.text_config.hidden_size * size, encoding)

    def text_inputs(self, segments: Sequence[Segment]) -> dict[str, Any]:
        """Return the text model's keywords for these segments, concatenated in one row."""
        device = self._model.device
        ids = torch.tensor([token for segment in segments for token in segment.ids], device=device)
        is_image, features, first = torch.zeros_like(ids, dtype=torch.bool), [], 0
        for segment in segments:
            for places, values in self._shown_in(segment):
                is_image[[first + place for place in places]] = True
                features.append(values)
            first += len(segment.ids)
        # Gemma's placeholder may lie beyond its embeddings.
        embeddings = self._model.get_input_embeddings()(ids.masked_fill(is_image, 0))
        positions = torch.as_tensor(np.hstack(list(map(_positions, segments))), device=device)
        has_grids = any(media.grid for segment in segments for media in segment.media)
        keywords: dict[str, Any] = {
            "position_ids": positions[:, None] if has_grids else positions[:1]
        }
        if features:
            inputs, *for_first_blocks = torch.cat(features, 1)
            embeddings = embeddings.masked_scatter(is_image[:, None], inputs.to(embeddings.dtype))
            if for_first_blocks:  # Qwen3-VL's DeepStack.
                keywords["visual_pos_masks"] = is_image[None]
                keywords["deepstack_visual_embeds"] = for_first_blocks
        return keywords | {"inputs_embeds": embeddings[None]}

    def _shown_in(self, segment: Segment) -> Iterator[tuple[list[int], Tensor]]:
        """Yield each image's placeholders in the segment, and their features.

        A segment may begin within an image, whose start is then cached already.
        """
        start = segment.start
        shown = [media for media in segment.media if media.end > start]
        ids = (
            [token for part in (*segment.ancestors, segment) for token in part.ids] if shown else []
        )
        for media in shown:
            span = range(media.start, min(media.end, len(ids)))
            places = [place for place in span if ids[place] == self.format.placeholder]
            own = [place - start for place in places if place >= start]
            features = self._features_of(media.image)
            if media.end <= len(ids) and features.shape[1] != len(places):
                raise UsageError(
                    f"An image stands for {len(places)} tokens, but {self._model.name_or_path} "
                    f"makes {features.shape[1]} of it. Give it the processor that it was published "
                    "with. A teacher or a reference needs the same one as the model."
                )
            yield own, features[:, len(places) - len(own) : len(places)]

    def _features_of(self, image: Image) -> Tensor:
        """Return [layers, placeholders, hidden]: the input, then any additions to early blocks."""
        if (features := self._features.get(image.digest)) is None:
            self._features[image.digest] = features = self.encode(image)
            self._cached_bytes += features.nbytes
        self._features.move_to_end(image.digest)
        while self._cached_bytes > self.cache_limit() and len(self._features) > 1:
            self._cached_bytes -= self._features.popitem(last=False)[1].nbytes
        return features

    def encode(self, image: Image) -> Tensor:
        """Run the encoder on one image alone, so that no other can change its rounding."""
        model, pieces = self._model.base_model, []
        # The sampler's features go on into the learner's graph, so they must be ordinary tensors.
        with torch.inference_mode(False), torch.no_grad(), self._fast():
            for inputs in self.format.inputs(image):
                tensors = {name: tensor.to(model.device) for name, tensor in inputs.items()}
                tensors["pixel_values"] = tensors["pixel_values"].to(self._dtype)
                output = model.get_image_features(**tensors, return_dict=True)
                layers = [
                    output.pooler_output,
                    *(getattr(output, "deepstack_features", None) or ()),
                ]
                pieces.append(torch.stack(list(map(_as_rows, layers))))
            return torch.cat(pieces, 1).to(self._dtype)


def _as_rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Return [tokens, hidden]. Families differ in whether one image's come in a batch or a list."""
    return (features if isinstance(features, Tensor) else torch.cat([*features])).flatten(0, -2)


def position_shift(images: Sequence[Media]) -> int:
    """Return how far the rotary position of the text after these images is from its index.

    An image with a grid takes up only as many positions as its longer side has tokens.
    """
    return sum(max(media.grid) - media.length for media in images if media.grid)


def _positions(segment: Segment) -> np.ndarray:
    """Return rotary positions [3, tokens]: in time, down and across. Text has all three equal."""
    indices = np.array(segment.positions)
    positions = np.tile(indices, (3, 1))
    for number, media in enumerate(segment.media):
        if media.grid:
            corner = media.start + position_shift(segment.media[:number])
            inside = (media.start <= indices) & (indices < media.end)
            rows, columns = np.divmod(indices[inside] - media.start, media.grid[1])
            positions[:, inside] = corner + np.stack([0 * rows, rows, columns])
            positions[:, indices >= media.end] += position_shift([media])
    return positions

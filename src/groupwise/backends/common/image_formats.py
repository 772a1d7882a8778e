"""How each family of models takes an image: the tokens that stand for it, and its pixels.

The tokens follow from an image's size alone, so a prompt is tokenised without reading the image.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from groupwise.errors import UsageError, hub_fault
from groupwise.system.images import pixels
from groupwise.types import Image

FAMILY_NAMES = "SmolVLM, Qwen2.5-VL, Qwen3-VL, Qwen3.5 or Gemma 3"


class Expansion(NamedTuple):
    """What stands for one image in a prompt."""

    text: str
    placeholders: int
    """How many of its tokens are replaced by the vision encoder's output."""
    grid: tuple[int, int] | None = None


class ImageFormat(ABC):
    """One model's image processor, with the run's `max_image_size`."""

    marker: ClassVar[str]
    """What the chat template writes for an image."""
    attends_both_ways: ClassVar[bool] = False
    """Whether an image's tokens see the later ones of the same image."""

    def __init__(self, config: Any, source: str, max_size: int | None) -> None:
        self._config, self._source, self._max_size = config, source, max_size
        self.placeholder: int = config.image_token_id

    @cached_property
    def processor(self) -> Any:
        """It is loaded at the first image. Pillow's gives the same pixels on every machine."""
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        def load(**settings: Any) -> Any:
            return AutoImageProcessor.from_pretrained(
                self._source, backend="pil", trust_remote_code=False, **settings
            )

        try:
            own = load()
        except (OSError, ValueError) as error:
            fault = hub_fault(error, "Save the model's processor beside it.")
            raise UsageError(f"Cannot load {self._source}'s image processor: {fault}") from error
        return load(**self._limited(own, self._max_size)) if self._max_size else own

    @property
    def changed_settings(self) -> dict[str, Any]:
        """What `max_image_size` has changed in the processor, as its files spell that."""
        if not self._max_size:
            return {}
        return self._limited(self.processor, self._max_size) | {"size": dict(self.processor.size)}

    @abstractmethod
    def _limited(self, processor: Any, side: int) -> dict[str, Any]:
        """Return the processor's settings that make it keep to a square of this side."""

    @abstractmethod
    def expansion(self, image: Image) -> Expansion:
        """Raises `ValueError` for a shape that the model cannot take."""

    @abstractmethod
    def inputs(self, image: Image) -> list[Mapping[str, Any]]:
        """Return the vision encoder's tensors for each piece that it can take by itself."""

    @property
    @abstractmethod
    def patches_per_token(self) -> int: ...

    def patches_at_once(self, tokens: int) -> int:
        """Return the patches in the largest of those pieces, for an image of so many tokens."""
        vision = self._config.vision_config
        return int(vision.image_size // vision.patch_size) ** 2

    def size_that_saves(self, side: int) -> int | None:
        """Return a `max_image_size` that saves time and loses no pixel of images up to `side`."""
        return None

    def _processed(self, image: Image, **settings: Any) -> Any:
        return self.processor(images=[pixels(image)], return_tensors="pt", **settings)

    def _refuse_below(self, least: int, side: int) -> None:
        if side < least:
            raise UsageError(f"This model needs a max_image_size of at least {least}, not {side}.")


class TiledFormat(ImageFormat):
    """SmolVLM's: rows of square tiles, and then the whole image as one more."""

    marker = "<image>"

    def _limited(self, processor: Any, side: int) -> dict[str, Any]:
        tile = processor.max_image_size["longest_edge"]
        self._refuse_below(tile, side)
        side = min(side // tile * tile, processor.size["longest_edge"])
        return {"size": {"longest_edge": side}}

    def size_that_saves(self, side: int) -> int | None:
        tile = self.processor.max_image_size["longest_edge"]
        enough: int = -(-side // tile) * tile
        is_enlarged = (
            self.processor.do_image_splitting and enough < self.processor.size["longest_edge"]
        )
        return enough if is_enlarged else None

    def expansion(self, image: Image) -> Expansion:
        _, rows, columns = self.processor.get_number_of_image_patches(image.height, image.width, {})
        per_tile = self.patches_at_once(0) // self.patches_per_token
        edge, tile = "<fake_token_around_image>", self.marker * per_tile
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        return Expansion(f"{tiles}{edge}<global-img>{tile}{edge}", (rows * columns + 1) * per_tile)

    def inputs(self, image: Image) -> list[Mapping[str, Any]]:
        # All tiles are of one size, so none has padding to mask.
        return [{"pixel_values": t} for t in self._processed(image)["pixel_values"].split(1, 1)]

    @property
    def patches_per_token(self) -> int:
        return int(self._config.scale_factor**2)


class GridFormat(ImageFormat):
    """Qwen's: a token for each cell of a grid that has the image's own shape."""

    marker = "<|vision_start|><|image_pad|><|vision_end|>"

    def _limited(self, processor: Any, side: int) -> dict[str, Any]:
        self._refuse_below(processor.patch_size * processor.merge_size, side)
        least, most = (min(side**2, processor.size[f"{end}_edge"]) for end in _EXTREMES)
        # These two limit the area, and take precedence over any that the model's files have.
        return {"min_pixels": least, "max_pixels": most}

    def expansion(self, image: Image) -> Expansion:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        cell = self.processor.patch_size * self.processor.merge_size
        areas = (self.processor.size[f"{end}_edge"] for end in _EXTREMES)
        rows, columns = (n // cell for n in smart_resize(image.height, image.width, cell, *areas))
        text = self.marker.replace("<|image_pad|>", "<|image_pad|>" * rows * columns)
        return Expansion(text, rows * columns, (rows, columns))

    def inputs(self, image: Image) -> list[Mapping[str, Any]]:
        processed = self._processed(image)
        return [{name: processed[name] for name in ("pixel_values", "image_grid_thw")}]

    @property
    def patches_per_token(self) -> int:
        return int(self._config.vision_config.spatial_merge_size**2)

    def patches_at_once(self, tokens: int) -> int:
        return tokens * self.patches_per_token


class SquareFormat(ImageFormat):
    """Gemma 3's: every image is stretched to one square."""

    marker = "<start_of_image>"
    attends_both_ways = True

    def _limited(self, processor: Any, side: int) -> dict[str, Any]:
        self._refuse_below(self._config.vision_config.image_size, side)
        return {}

    def expansion(self, image: Image) -> Expansion:
        count = self._config.mm_tokens_per_image
        text = f"\n\n{self.marker}{'<image_soft_token>' * count}<end_of_image>\n\n"
        return Expansion(text, count)

    def inputs(self, image: Image) -> list[Mapping[str, Any]]:
        return [{"pixel_values": self._processed(image, do_pan_and_scan=False)["pixel_values"]}]

    @property
    def patches_per_token(self) -> int:
        return int(self.patches_at_once(0) // self._config.mm_tokens_per_image)


_EXTREMES = ("shortest", "longest")
_FORMATS: dict[str, type[ImageFormat]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), TiledFormat),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), GridFormat),
    "gemma3": SquareFormat,
}


def image_format(model: Any, max_size: int | None) -> ImageFormat | None:
    """Return the format of a named or a loaded model, or None if it is in none of the families."""
    from transformers import AutoConfig  # Takes seconds to import.

    if isinstance(model, str):
        config, source = AutoConfig.from_pretrained(model, trust_remote_code=False), model
    else:
        config, source = model.config, model.name_or_path
    kind = _FORMATS.get(config.model_type)
    return kind(config, source, max_size) if kind else None

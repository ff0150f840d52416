"""Makes up the images of a vision-language model, and the tokens that stand for them."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import click
import torch

DEFAULT_SIDE = 448
"""For a tower that takes any size."""
_TOKEN_TYPES = "mm_token_type_ids", "token_type_ids"


@dataclass(frozen=True)
class Images:
    """The square images of each of a model's samples."""

    model: Any
    count: int
    side: int
    tokens: int = 0
    """What one image takes of the sample's length."""

    @classmethod
    def of(cls, model: Any, count: int, side: int | None) -> Images:
        kind, vision = type(model).__name__, getattr(model.config, "vision_config", None)
        if vision is None or getattr(model.config, "image_token_id", None) is None:
            raise click.UsageError(f"--images would have no effect: {kind} takes none with text.")
        if "image_grid_thw" in _arguments(model) or vision.model_type == "pixtral":
            merged = (getattr(each, "spatial_merge_size", 0) for each in (vision, model.config))
            unit = vision.patch_size * max(1, *merged)
            units = max(round((side or DEFAULT_SIDE) / unit), 1)
            return cls(model, count, units * unit, units**2)
        own = getattr(vision, "image_size", None)
        own = own[0] if isinstance(own, list | tuple) else own
        if side not in (None, own):
            raise click.UsageError(
                f"{kind} resizes each image or crop to {own} pixels. Leave out --image-size, and "
                "count each crop in --images."
            )
        try:
            one = cls(model, 1, own or DEFAULT_SIDE)
            with torch.no_grad():
                features = model.get_image_features(**one.pixels(1), return_dict=True)
            elements = sum(part.numel() for part in features.pooler_output)
        except Exception as error:
            raise ValueError(
                f"Cannot make up images for {kind} ({type(error).__name__}: {error}). Give "
                "module:function with your own."
            ) from error
        return cls(model, count, one.side, elements // model.get_input_embeddings().embedding_dim)

    @property
    def least_length(self) -> int:
        """Each image is followed by one token of text."""
        return self.count * (self.tokens + 1) + 1

    def with_text(self, ids: torch.Tensor) -> dict[str, Any]:
        """The model's inputs, with the images at the start of each row of `ids`."""
        marks = torch.zeros_like(ids)
        marks[:, 1 : self.least_length].unflatten(1, (self.count, -1))[..., :-1] = 1
        ids = ids.masked_fill(marks.bool(), self.model.config.image_token_id)
        types = [name for name in _TOKEN_TYPES if name in _arguments(self.model)][:1]
        return {"input_ids": ids, **dict.fromkeys(types, marks), **self.pixels(len(ids))}

    def pixels(self, batch: int) -> dict[str, Any]:
        weight, vision = next(self.model.parameters()), self.model.config.vision_config
        count, names = batch * self.count, _arguments(self.model)
        place = None if weight.is_meta else weight.device  # Sizes stay real, as models read them.
        if "image_grid_thw" in names:
            across, depth = self.side // vision.patch_size, vision.temporal_patch_size
            patches = weight.new_zeros(count * across**2, 3 * depth * vision.patch_size**2)
            grid = torch.tensor([[1, across, across]] * count, device=place)
            return {"pixel_values": patches, "image_grid_thw": grid}
        given = {"pixel_values": weight.new_zeros(count, 3, self.side, self.side)}
        if vision.model_type == "pixtral":
            given["image_sizes"] = torch.full((count, 2), self.side, device=place)
        return given


def _arguments(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)

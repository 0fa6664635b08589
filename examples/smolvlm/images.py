"""From an image file to the tiles that the vision encoder reads."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

LANCZOS = Image.Resampling.LANCZOS


def load_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB, white where it is transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read the image {path}: {cause}") from error

    if image.mode.startswith(("I", "F")):  # 16- or 32-bit greyscale, which `convert` would clip
        white = 1.0 if image.mode == "F" else 65535.0
        grey = np.clip(np.asarray(image) / white, 0, 1)
        image = Image.fromarray(np.round(255 * grey).astype(np.uint8))
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")


def split_image(
    image: Image.Image, tile_size: int, splits: int
) -> tuple[np.ndarray, tuple[int, int]]:
    """Cuts the longer side into `splits` tiles, and adds the whole image as the last tile.

    Returns `f32[tiles, tile_size, tile_size, 3]` in [-1, 1], and the rows and columns of the cut.
    With one split nothing is cut: there are no rows, and the whole image is the only tile.
    """
    # Two resizes, and an even shorter side between them, give the published processor's pixels.
    longer, aspect = splits * tile_size, image.width / image.height
    shorter = int(longer / aspect if aspect >= 1 else longer * aspect)
    shorter = max(shorter + shorter % 2, 1)
    width, height = (longer, shorter) if aspect >= 1 else (shorter, longer)
    rows, columns = math.ceil(height / tile_size), math.ceil(width / tile_size)
    image = image.resize((width, height), LANCZOS)
    image = image.resize((columns * tile_size, rows * tile_size), LANCZOS)

    if splits == 1:
        rows = columns = 0
    tiles = [
        image.crop((x * tile_size, y * tile_size, (x + 1) * tile_size, (y + 1) * tile_size))
        for y in range(rows)
        for x in range(columns)
    ]
    tiles.append(image.resize((tile_size, tile_size), LANCZOS))
    return np.array(tiles, np.float32) / 127.5 - 1, (rows, columns)

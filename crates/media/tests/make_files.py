"""Writes the files that the tests decode. Needs Pillow; run it from anywhere."""

from pathlib import Path

from PIL import Image

FOLDER = Path(__file__).parent / "files"
ORIENTATION = 0x0112
QUARTERS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0)]


def quarters(mode: str, colours: list[tuple[int, ...]]) -> Image.Image:
    """64 x 32 pixels, with the colours from the top left to the bottom right."""
    image = Image.new(mode, (64, 32))
    for index, colour in enumerate(colours):
        left, top = index % 2 * 32, index // 2 * 16
        image.paste(Image.new(mode, (32, 16), colour if len(colour) > 1 else colour[0]), (left, top))
    return image


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    rgb = quarters("RGB", [*QUARTERS])
    for name in ["plain.png", "plain.jpg", "plain.webp", "plain.gif"]:
        rgb.save(FOLDER / name, quality=95)
    rgb.save(FOLDER / "lossless.webp", lossless=True)
    rgb.save(FOLDER / "progressive.jpg", quality=95, progressive=True)
    rgb.convert("CMYK").save(FOLDER / "cmyk.jpg", quality=95)
    rgb.convert("P").save(FOLDER / "palette.png")
    for name in ["animated.gif", "animated.webp", "animated.png"]:
        rgb.save(FOLDER / name, save_all=True, append_images=[rgb.rotate(180)], lossless=True)

    # Stored on its side, as by a phone that is held upright.
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    for name in ["turned.jpg", "turned.png", "turned.webp"]:
        rgb.transpose(Image.Transpose.ROTATE_90).save(FOLDER / name, quality=95, exif=exif)

    clear = quarters("RGBA", [(255, 0, 0, 255), (0, 0, 0, 0), (0, 0, 255, 255), (0, 0, 0, 255)])
    for name in ["clear.png", "clear.webp", "clear.gif"]:
        clear.save(FOLDER / name, lossless=True)
    quarters("LA", [(0, 255), (0, 170), (0, 85), (0, 0)]).save(FOLDER / "grey-alpha.png")
    for name in ["grey.png", "grey.jpg"]:
        quarters("L", [(0,), (85,), (170,), (255,)]).save(FOLDER / name, quality=95)
    quarters("I;16", [(0,), (21845,), (43690,), (65535,)]).save(FOLDER / "grey-16.png")


if __name__ == "__main__":
    main()

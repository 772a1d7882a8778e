"""Small pictures of one colour, which a test can tell apart by any pixel."""

import base64
import io

import PIL.Image

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def picture(colour, size=(4, 3)):
    return PIL.Image.new("RGB", size, COLOURS[colour])


def png(colour, size=(4, 3)):
    picture(colour, size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def encoded(colour):
    return base64.b64encode(png(colour)).decode()


def url(colour):
    return f"data:image/png;base64,{encoded(colour)}"


def colour_of(image):
    """Return the strongest colour of a PIL image, a data URL or a file."""
    if isinstance(image, str) and image.startswith("data:image/"):
        image = io.BytesIO(base64.b64decode(image.partition(",")[2]))
    if not isinstance(image, PIL.Image.Image):
        with PIL.Image.open(image) as opened:
            return colour_of(opened)
    pixel = image.convert("RGB").getpixel((0, 0))
    return list(COLOURS)[pixel.index(max(pixel))]

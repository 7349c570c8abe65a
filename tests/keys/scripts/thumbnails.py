import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from PIL import Image, ImageFilter

import snapreg

BLUR = ImageFilter.GaussianBlur(1)
WATERMARK = Image.new("RGB", (2, 2), "red")


def shrink(source, target, size, name):
    with Image.open(os.path.join(source, name)) as image:
        small = image.filter(BLUR).resize(size, Image.Resampling.LANCZOS)
    small.paste(WATERMARK)
    small.save(os.path.join(target, name))


@snapreg.cached("snapshots")
def thumbnails(directory, source, size=(4, 4)):
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(shrink, source, directory, size), os.listdir(source)))


print(thumbnails("images"))

import re

from keyspan.mask import builders
from tools import gallery


def test_the_gallery_has_every_builder_and_is_up_to_date():
    page = (gallery.DOCS / "gallery.md").read_text("utf-8")
    assert set(gallery.BUILDERS) == set(builders.__all__)
    assert page == gallery.page(), "Run python tools/gallery.py"
    assert all((gallery.DOCS / path).is_file() for path in re.findall(r"images/\w+\.png", page))

import base64
import io
import re
import subprocess
import sys

import numpy as np
from PIL import Image

import keyspan as ks
from keyspan.mask.pictures.grid import HIDDEN, VISIBLE


def images(mask):
    sources = re.findall(r'src="data:image/png;base64,([^"]+)"', mask._repr_html_())
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(source)))) for source in sources]


def test_each_sequence_has_its_picture():
    mask = ks.valid_lengths([4, 2, 3], 4, 5) & ks.causal(4, 5)
    for pixels, cells in zip(images(mask), mask.to_dense()[:, 0].numpy(), strict=True):
        centres = pixels[9::18, 9::18]
        assert np.array_equal(centres, np.where(cells[..., None], VISIBLE, HIDDEN))


def test_a_narrow_window_shows_among_a_million_tokens():
    mask = ks.window(10**6, left=3, right=0)
    (pixels,) = images(mask)
    assert (pixels != HIDDEN).any(2).diagonal().all()
    assert tuple(pixels[0, 5]) == HIDDEN
    assert len(mask._repr_html_()) < 20_000
    assert "scaled down" in mask._repr_html_()


def test_one_row_is_thick_enough_to_see_and_no_row_is_no_picture():
    assert images(ks.causal(1, 5000))[0].shape == (18, 256, 3)
    assert images(ks.full(0, 3)) == []


def test_it_needs_no_extra():
    code = "import keyspan, sys; keyspan.causal(3)._repr_html_(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "PIL"} & set(modules)

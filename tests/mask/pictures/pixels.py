"""Reading what a plot shows."""

import numpy as np


def rendered(figure):
    if figure.stale:
        figure.canvas.draw()
    return np.asarray(figure.canvas.buffer_rgba())[..., :3]


def colour_at(ax, query, key):
    pixels = rendered(ax.figure)
    x, y = ax.transData.transform((key, query))
    return tuple(pixels[len(pixels) - 1 - int(y), int(x)].tolist())

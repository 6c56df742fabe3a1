"""Reading a Matplotlib figure back."""

import numpy as np


def drawn(figure):
    """The numbers of a figure's first plot, in the order of their cells."""
    plot = figure.axes[0]
    if plot.images:
        return plot.images[0].get_array().filled(np.nan).flatten().tolist()
    if plot.containers:
        return [bar.get_height() for bar in plot.containers[0]]
    return [y for line in plot.lines if line.get_marker() == "o" for y in line.get_ydata()]

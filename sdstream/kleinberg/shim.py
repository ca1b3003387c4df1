import numpy as np
from types import SimpleNamespace
from sdstream.rectangles.layout import *
from sdstream.rectangles.layout import _resize_cells,_cut_sample,_matched,_rebin_ring
def rebin(ring, old, old_index, n_live, n_slots, width, cleared, most_rows, wanted):
    rows, old_width = ring.rows, len(old.numbers)
    _resize_cells(ring, width, wanted)
    ring.cells[:, cleared] = np.nan
    sample = _cut_sample(ring)
    kept = np.arange(width, dtype=np.int32)
    kept[old_width:] = kept[cleared] = -1
    bins = recut(old, sample, 64, rows <= 1_024) if rows else blank_bins(width)
    owners = np.repeat(np.arange(width), np.diff(bins.first))
    sources = old.first[kept[owners].clip(0)] + _matched(bins, old, kept)
    lines = old_index[sources]
    lines[kept[owners] < 0] = 0
    index = make_index(bins, lines, n_slots, n_live)
    _rebin_ring(ring, old, bins, kept[:old_width], SimpleNamespace(ring=most_rows), wanted)
    return bins, index

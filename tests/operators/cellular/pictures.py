from streamcell.operators.cellular import cells
from streamcell.operators.cellular.exposure import Exposure, transfer
from streamcell.operators.cellular.frames import as_raster


def half_size(frame):
    raster = as_raster(frame)
    return cells.half_size(raster.samples, transfer(raster, Exposure(0, raster.white)))

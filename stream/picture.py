from streamcell.pictures.picture import (
    IMAGE_SUFFIXES,
    JPEG_QUALITY,
    JPEG_START,
    PNG_START,
    Frame,
    Picture,
    ResultBytes,
)

__all__ = ["IMAGE_SUFFIXES", "JPEG_QUALITY", "JPEG_START", "PNG_START", "Frame", "Picture", "ResultBytes"]

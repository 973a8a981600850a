from streamcell.pictures.edge_maps import overlay, read_edges

__all__ = ["overlay", "read_edges"]

"""What `streamcell state` does to stored models and positions."""

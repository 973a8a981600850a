"""Cameras, video files and folders of images."""

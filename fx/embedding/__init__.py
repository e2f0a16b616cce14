"""Embedders for images, texts and audio, and the resumable embedding job."""

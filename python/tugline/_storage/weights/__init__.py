"""Weights in safetensors files: reading them for the meta device, and saving them."""

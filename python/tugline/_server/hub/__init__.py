"""Turns a Hugging Face name or folder into an export."""

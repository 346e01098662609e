"""Whisper, on mlx-audio's model and decoder."""

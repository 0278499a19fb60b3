"""Hugging Face's `transformers.Trainer`. Its workers find each other as PyTorch's do."""

"""Reads examples' files without TensorFlow, to say what they really hold."""

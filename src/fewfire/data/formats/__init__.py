"""Reads one file, of events, frames, audio or text. Nothing here knows of data sets."""

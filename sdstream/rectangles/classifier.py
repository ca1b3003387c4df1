"""Pickles of release 0.1.0 name this. With no class given, `loads` finds it from the file."""

SDClassifier = None

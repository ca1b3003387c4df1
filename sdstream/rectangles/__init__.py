"""SDClassifier: rectangles whose class counts follow the stream. See docs/how-it-works.md."""

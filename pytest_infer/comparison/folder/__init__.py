"""The baseline's folder: reading it, saving to it, and the models that it keeps."""

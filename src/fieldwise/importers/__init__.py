"""Read the model files of other tools. Each reader is `read(path) -> Foreign`."""

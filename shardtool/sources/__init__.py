"""Finding files, telling their formats, counting their samples and reporting their problems."""

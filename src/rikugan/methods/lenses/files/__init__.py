"""The files of fitted lenses: ours, their authors', and the published ones."""

"""What is kept on disk: the store in the data folder, and investigations."""

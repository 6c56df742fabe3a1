"""The models that the server holds."""

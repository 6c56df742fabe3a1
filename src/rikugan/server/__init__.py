"""The HTTP and WebSocket server behind the page."""

"""Ports, access control and the socket: how bytes reach the server and leave it."""

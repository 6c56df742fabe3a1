"""The server's jobs: how they queue, report and are cancelled."""
